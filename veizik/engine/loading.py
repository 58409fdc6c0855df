"""Starts llama-server, and waits until it has loaded its model."""

import threading
from collections.abc import Callable, Mapping, Sequence

from veizik_base.platform.child import Child

_LOADED = "model loaded"


def start_and_load(
    child: Child,
    command: Sequence[str],
    environment: Mapping[str, str],
    meanwhile: Callable[[], object] = lambda: None,
    listener: Callable[[str], None] = lambda line: None,
) -> None:
    """Return once the model is loaded. Raise MachineError if the engine ends first.

    A load may take any time while it makes progress. `Child` ends one that has stalled.
    """
    loaded_or_ended = threading.Event()

    def on_line(line: str) -> None:
        listener(line)
        if not line or line.endswith(_LOADED):
            loaded_or_ended.set()

    child.start(command, environment, on_line)
    meanwhile()
    loaded_or_ended.wait()
    if child.ended.is_set():
        raise child.failure("loading the model")
