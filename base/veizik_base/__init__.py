"""Plumbing that every other package shares: errors, hints, files, times, HTTPS and the system."""
