"""Keeps a stalled licence from holding a process's connections.

A frozen replica can hold a licence's row, and every transaction that waits for the row holds a
connection. So only a few transactions of a licence run at once. The rest queue in order, and are
turned away once the running ones have stalled, or before the database would end them as idle.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from veizik_licensing.daemon.problems import Problem

_AT_ONCE = 4
_STALLED_AFTER_SECONDS = 2


class Turns:
    def __init__(self, longest_wait: float) -> None:
        self._longest_wait, self._changed = longest_wait, threading.Condition()
        self._starts: dict[str, list[float]] = {}  # of the turns in progress, by licence
        self._queue: list[tuple[str, object]] = []  # the licence and a ticket of each that waits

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
        deadline = time.monotonic() + self._longest_wait
        with self._changed:
            self._queue.append(place := (licence_id, object()))
            try:
                while True:
                    starts, now = self._starts.get(licence_id, []), time.monotonic()
                    first = next(each for each in self._queue if each[0] == licence_id)
                    if len(starts) < _AT_ONCE and first is place:
                        self._starts[licence_id] = [*starts, now]
                        return now
                    since = starts[-1] if len(starts) >= _AT_ONCE else now
                    if (patience := min(since + _STALLED_AFTER_SECONDS, deadline) - now) <= 0:
                        message = "The service is busy with this licence."
                        hint = "Try again shortly."
                        raise Problem(503, "busy", message, hint, {"Retry-After": "5"})
                    self._changed.wait(patience)
            finally:
                self._queue.remove(place)
                self._changed.notify_all()
