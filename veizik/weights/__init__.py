"""Which weights a model may run on, where they are, and the files derived from them."""
