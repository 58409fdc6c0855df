"""Predicts the engine's memory, both to place a model before each start and for `fit`."""
