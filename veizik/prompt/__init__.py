"""Prepares what is sent to a model: text, pictures, sampling settings and JSON schemas."""
