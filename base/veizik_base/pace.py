"""Gives up on a peer that sends a byte now and then, which a socket's timeout never catches."""

import io
import time
from typing import Any

MIN_BYTES = 4096  # in each period of the socket's timeout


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
