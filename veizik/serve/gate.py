"""The queue. Requests wait here, not in the engine, so that the wait is bounded and in order."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from veizik.serve.errors import try_later


class Gate:
    def __init__(self, slots: int, queue: int) -> None:
        self.slots, self.queue = slots, queue
        self.open = 0  # requests, from their first byte to their last
        self.running = 0
        self.waiting = 0
        self._free = asyncio.Semaphore(slots)

    @contextmanager
    def place(self) -> Iterator[None]:
        if self.open >= self.slots + self.queue:
            raise try_later(
                "server_busy",
                f"The server already has {self.open} requests (--slots {self.slots} and "
                f"--queue {self.queue}).",
            )
        self.open += 1
        try:
            yield
        finally:
            self.open -= 1

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        self.waiting += 1
        try:
            await self._free.acquire()
        finally:
            self.waiting -= 1
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1
            self._free.release()
