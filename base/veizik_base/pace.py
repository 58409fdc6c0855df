"""Holds downloads to the user's limits, and gives up on a peer that sends a byte now and then."""

import io
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

MIN_BYTES = 4096  # in each period of the socket's timeout, which alone never catches such a peer
DEFAULT_CONNECTIONS, MAX_CONNECTIONS = 16, 64
_MIN_CONNECTION_RATE = 1_000_000


class Limits(NamedTuple):
    connections: int = DEFAULT_CONNECTIONS
    rate: int | None = None  # bytes a second, over all the connections

    @property
    def useful_connections(self) -> int:
        """A low rate is not shared out, or each connection would seem to have stalled."""
        shares = self.rate // _MIN_CONNECTION_RATE if self.rate else self.connections
        return max(1, min(self.connections, shares))


# A command sets how to find its limits, which are read only once it downloads something.
FIND_LIMITS: ContextVar[Callable[[], Limits]] = ContextVar("FIND_LIMITS", default=Limits)


class Throttle:
    """Holds the threads that share it to `rate` bytes a second, unless that is None."""

    def __init__(self, rate: int | None) -> None:
        self._rate, self._paid_until, self._lock = rate, time.monotonic(), threading.Lock()

    def spend(self, count: int) -> None:
        if self._rate:
            with self._lock:
                now = time.monotonic()
                # A late thread may catch up a little, but a long pause earns no burst.
                until = self._paid_until = max(self._paid_until, now - 0.1) + count / self._rate
            time.sleep(max(0, until - now))


class TooSlowError(TimeoutError):
    """The peer is not silent, but it sends too little ever to finish."""


def paced(stream: io.BufferedReader, seconds: float) -> io.BufferedReader:
    """Wrap an unread stream, so that waiting over `seconds` for MIN_BYTES raises TooSlowError."""
    return io.BufferedReader(_Paced(stream.detach(), seconds))


class _Paced(io.RawIOBase):
    def __init__(self, raw: Any, seconds: float) -> None:
        self._raw, self._seconds = raw, seconds
        self._received, self._waited = 0, 0.0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._waited > self._seconds:
            raise TooSlowError
        # Only the wait counts, so that a slow disk is not blamed on the peer.
        began = time.monotonic()
        count: int = self._raw.readinto(buffer)
        self._waited += time.monotonic() - began
        self._received += count
        if self._received >= MIN_BYTES:
            self._received, self._waited = 0, 0.0
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()
