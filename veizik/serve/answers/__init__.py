"""Checks a request for text, and gets its answer from the engine, whatever the client's API."""
