"""A conversation with a model, apart from the terminal that shows it."""
