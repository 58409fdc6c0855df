"""The port, who may use it, and the routes that it answers."""
