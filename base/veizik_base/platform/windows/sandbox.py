"""Says how far a child is confined. The job that `child` puts it in is all that confines it."""


def offered() -> tuple[str, ...]:
    return ("new processes",)


def shortfall() -> str:
    return "but on Windows the engine can still reach your files and the network"
