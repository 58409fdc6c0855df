"""Decides whether a model may run. It never fetches, converts or starts a process."""
