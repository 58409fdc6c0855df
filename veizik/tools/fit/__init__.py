"""Estimates whether a model fits on a device, before it is downloaded."""
