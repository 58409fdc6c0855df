"""Writes one folder from which a machine with no network installs and runs."""
