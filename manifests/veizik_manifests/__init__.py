"""Signed formats and tree digests. No network and no policy."""
