"""Finds when a model should be loaded again with another number of threads.

Each thread waits for the slowest, so one that shares its core with another program holds up all.
The engine can't change their number while it runs.
"""

import os
import time

from veizik_base.platform.contention import is_contended, seconds_used_by_others, threads_beside

_LOSS_IF_DISPLACED = 0.4  # of the speed
_LEAST_LOST_SECONDS = 4  # Other work that soon ends is not worth a load.


class ThreadFit:
    """Adds up the time that an engine's answers lose because it has too many threads or too few."""

    def __init__(self, pid: int, threads: int, most: int, load_seconds: float) -> None:
        self._pids, self._threads, self._most = (pid, os.getpid()), threads, most
        self._best, self._lost_seconds, self._load_seconds = threads, 0.0, load_seconds
        self.begin()

    def begin(self) -> None:
        self._since, self._used = time.monotonic(), seconds_used_by_others(self._pids)

    def count(self) -> None:
        """Count the time since `begin`, or since the last count, as spent on answers."""
        since, used = self._since, self._used
        self.begin()
        seconds = self._since - since
        best = threads_beside((self._used - used) / max(seconds, 1e-3), self._most)
        if best == self._threads:
            self._lost_seconds = max(0, self._lost_seconds - seconds * _LOSS_IF_DISPLACED)
        else:
            loss = _LOSS_IF_DISPLACED if best < self._threads else 1 - self._threads / best
            self._best, self._lost_seconds = best, self._lost_seconds + seconds * loss

    def better(self, reading_seconds: float) -> int | None:
        """Return a better number, once more time was lost than a load and that reading take."""
        if self._lost_seconds <= max(self._load_seconds + reading_seconds, _LEAST_LOST_SECONDS):
            return None
        self._lost_seconds = 0
        # The other work may have ended, or begun again, since the last answer.
        busy = is_contended(max(self._best, self._threads))
        return self._best if busy == (self._best < self._threads) else None
