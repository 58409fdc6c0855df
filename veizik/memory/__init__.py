"""One model of the engine's memory, shared by the placement before each start and by `fit`."""
