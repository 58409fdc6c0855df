"""How a caller proves who it is, by key, password, code or token, and so gets a lease."""
