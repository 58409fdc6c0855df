"""Converts Hugging Face checkpoints to GGUF, without PyTorch."""

# Raise this whenever the same checkpoint would give other bytes, so that caches are made again.
VERSION = 1
