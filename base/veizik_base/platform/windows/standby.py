"""Windows can't fork, so every command makes its own imports."""

CAN_FORK = False
