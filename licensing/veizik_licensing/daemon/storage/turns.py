"""Keeps the transactions of one licence from taking all of a process's connections.

A frozen replica can hold a licence's row, and every transaction that waits for the row holds a
connection. So only a few transactions of a licence run at once. The rest queue while those keep
ending, and are turned away once they have stalled.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from veizik_licensing.daemon.problems import Problem

_AT_ONCE = 4
_STALLED_AFTER_SECONDS = 2


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._starts: dict[str, list[float]] = {}  # of the turns in progress, by licence

    @contextmanager
    def for_transaction(self) -> Iterator[Callable[[str], None]]:
        """Yield a function that waits for a licence's turn, which lasts until the block ends."""
        taken: dict[str, float] = {}

        def take(licence_id: str) -> None:
            if licence_id not in taken:
                taken[licence_id] = self._begin(licence_id)

        try:
            yield take
        finally:
            with self._changed:
                for licence_id, start in taken.items():
                    self._starts[licence_id].remove(start)
                    if not self._starts[licence_id]:
                        del self._starts[licence_id]
                self._changed.notify_all()

    def _begin(self, licence_id: str) -> float:
        with self._changed:
            while len(starts := self._starts.setdefault(licence_id, [])) >= _AT_ONCE:
                patience = starts[-1] + _STALLED_AFTER_SECONDS - time.monotonic()
                if patience <= 0:
                    message, hint = "The service is busy with this licence.", "Try again shortly."
                    raise Problem(503, "busy", message, hint, {"Retry-After": "5"})
                self._changed.wait(patience)
            starts.append(time.monotonic())
            return starts[-1]
