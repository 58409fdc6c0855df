"""`veizik run`: one generation, written to a folder."""
