"""The llama.cpp process: its settings, its memory and its life."""
