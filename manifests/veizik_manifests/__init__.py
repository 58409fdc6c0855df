"""The signed formats and their checks. Nothing here uses the network."""
