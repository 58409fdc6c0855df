"""Changes which weights are on this machine: pulls, imports, converts and removes them."""
