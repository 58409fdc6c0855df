"""Learns from the weights store which index is the newest, without holding up renewals."""

import asyncio
import logging
import threading
from concurrent.futures import Future

from veizik_base.errors import VeizikError
from veizik_licensing.daemon.service import Service
from veizik_manifests.index_hint import IndexHint

_LOG = logging.getLogger(__name__)
_WAIT_SECONDS = 0.25
_USABLE_SECONDS = 10


class HintCache:
    """Reads the hint at most once a second, and only while devices are renewing."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._hint: IndexHint | None = None
        self._asked_at = self._read_at = 0
        self._reading: Future[None] | None = None

    async def current(self) -> IndexHint | None:
        """Return the hint, or None if it isn't known, which makes a device check its source."""
        if self._service.weights is None:
            return None
        now = int(self._service.clock())
        if now != self._asked_at and (self._reading is None or self._reading.done()):
            self._asked_at, self._reading = now, Future()
            # A store that hangs must neither take a worker from renewals nor delay a shutdown.
            threading.Thread(target=self._read, args=(now, self._reading), daemon=True).start()
            await asyncio.wait([asyncio.wrap_future(self._reading)], timeout=_WAIT_SECONDS)
        return self._hint if abs(now - self._read_at) <= _USABLE_SECONDS else None

    def _read(self, now: int, done: Future[None]) -> None:
        assert self._service.weights
        try:
            self._hint = IndexHint.read_from(self._service.weights)
        except VeizikError as error:
            _LOG.debug("Leases will not name the index. %s", error.message)
            self._hint = None
        finally:
            self._read_at = now
            done.set_result(None)
