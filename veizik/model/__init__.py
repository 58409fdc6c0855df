"""Describes a model: its variants and files, its GGUF header, and the modes that it runs in."""
