"""Decides whether a model may run. It reads files, and never fetches, converts or starts."""
