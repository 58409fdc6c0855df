"""The JSON routes, for devices, owners' scripts and the vendor's shop."""
