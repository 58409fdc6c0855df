"""The calls to Linux."""
