"""Measures a model's speed on this machine, and searches for settings that make it quicker."""
