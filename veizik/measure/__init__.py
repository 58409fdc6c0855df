"""How quickly a model runs on this machine, and the settings that make it quicker."""
