"""Starts llama-server, and waits until it has loaded its model."""

import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from veizik_base.platform.child import Child
from veizik_base.platform.sockets import EngineSocket


def start_and_load(
    child: Child,
    address: Path,
    command: Sequence[str],
    environment: Mapping[str, str],
    meanwhile: Callable[[], object] = lambda: None,
    listener: Callable[[str], None] = lambda line: None,
) -> None:
    """Return once it answers at `address`. Raise MachineError if the engine ends first.

    A load may take any time while it makes progress. `Child` ends one that has stalled.
    """
    loaded_or_ended, socket = threading.Event(), EngineSocket(address)

    def on_line(line: str) -> None:
        listener(line)
        if not line or socket.is_open_after(line, child.pid):
            loaded_or_ended.set()

    child.start([*command, *socket.flags], {**environment, **socket.variables}, on_line)
    meanwhile()
    child.wait(loaded_or_ended)
    if child.ended.is_set():
        raise child.failure("loading the model")
