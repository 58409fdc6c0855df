"""Ollama's API, which many applications speak and no other."""
