"""One model in the server's memory, from the first request for it until it is unloaded."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace

from veizik.engine.progress import Phase
from veizik.engine.server import Server, longest_context
from veizik.guard.weights import WeightsChangedError
from veizik.guard.withdrawals import require_not_withdrawn
from veizik.serve.engine import EngineInfo
from veizik.serve.errors import ApiError, engine_stopped, for_log, from_veizik_error, try_later
from veizik.serve.pool.ledger import Promise
from veizik.serve.pool.settings import Context
from veizik.serve.pool.threads import ThreadFit
from veizik_base.errors import UnavailableError, VeizikError
from veizik_base.platform.hardware import available_memory


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """What a request needs of an engine."""

    key: str
    revision: object = None
    mode: str | None = None
    context: Context = None
    shared: bool = False  # It has several callers, whose prompt caches must be kept apart.


class Resident:
    """A model that is loading or loaded. Once it is loaded, only the event loop changes it."""

    server: Server  # These are set by its load.
    engine: EngineInfo
    usual_context: int  # the context that it would have been given by default

    def __init__(self, wanted: Wanted) -> None:
        self.wanted = wanted
        self.users = 0  # the requests that use it or wait for it
        self.slots = self.running = self.waiting = 0  # The last two count answers.
        self.most_slots = 0  # the slots that it would be given for requests that come at once
        self.crowded = False  # It replaces an engine that needed more than one slot.
        self.threads: int | None = None  # the number that suits the other work on the machine
        self.thread_fit: ThreadFit | None = None  # None if the number of threads is fixed
        self.keep_seconds: float | None = None  # how long a client wants it kept while idle
        self.began = self.last_used = time.monotonic()
        self.phase: Phase = "waiting"  # of its load
        self.loaded = False
        self.failure: Exception | None = None  # why it could not be loaded
        self.withdrawal: VeizikError | None = None  # as of the last check
        self.leaving = False  # It takes no new request, and is unloaded once it has no users.
        self.settled = asyncio.Event()  # It is loaded, or has failed to load.
        self.unused = asyncio.Event()
        self.gone = asyncio.Event()
        self._closing = threading.Lock()

    def finish_loading(self) -> None:
        self.slots = self.server.load_options.slots
        self.most_slots = max(self.most_slots, self.slots)
        self._free_slots = asyncio.Semaphore(self.slots)
        self.loaded, self.last_used = True, time.monotonic()
        self.settled.set()

    async def until_loaded(self) -> None:
        await self.settled.wait()
        if self.failure:
            raise self.failure

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.users += 1
        self.unused.clear()
        try:
            yield
        finally:
            self.users -= 1
            self.last_used = time.monotonic()
            if not self.users:
                self.unused.set()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Hold a slot. Answers wait here and not in the engine, so that they keep their order."""
        self.waiting += 1
        try:
            await self._free_slots.acquire()
        finally:
            self.waiting -= 1
        if self.thread_fit and not self.running:
            self.thread_fit.begin()
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1
            self._free_slots.release()
            if self.thread_fit:
                self.thread_fit.count()

    def better_threads(self) -> int | None:
        """Return another number of threads, if that is worth a load and the loss of its caches."""
        if self.users or not (self.loaded and self.thread_fit and self.engine.caches):
            return None
        threads = self.thread_fit.better(self.engine.caches.reading_seconds)
        if not threads:
            return None
        # The other programs may have taken the memory that a new load would ask for.
        once_unloaded = available_memory() + self.server.child.private_memory()
        return threads if once_unloaded > self.server.placement.host_bytes else None

    @property
    def idle_seconds(self) -> float:
        return 0 if self.users else time.monotonic() - self.last_used

    @property
    def can_grow(self) -> bool:
        return self.slots < self.most_slots

    @property
    def ended(self) -> bool:
        return self.server.child.ended.is_set()

    def weights_change(self) -> WeightsChangedError | None:
        """Return the error that says so, if a weights file is known to have changed."""
        try:
            self.server.verified.weights.is_settled()
        except WeightsChangedError as error:
            return error.with_traceback(None)
        return None

    def check_withdrawal(self, warn: Callable[[str], None]) -> None:
        """Find out whether the publisher has withdrawn the running engine or its model."""
        verified, model = self.server.verified, self.server.verified.model
        try:
            require_not_withdrawn(verified.site, verified.engine.installed, *model.versions)
            self.withdrawal = None
        except UnavailableError as error:
            if not self.withdrawal:
                warn(for_log(f"No longer answering with {model.key}.", error))
            self.withdrawal = error

    def refusal(self) -> ApiError | None:
        """Return the error to answer with if the engine can take no request now."""
        if cause := self.withdrawal or self.weights_change():
            return from_veizik_error(cause)
        if self.server.frozen:
            return try_later("engine_unavailable", "The engine is not responding.")
        return engine_stopped() if self.ended else None

    def close(self) -> None:
        """End the engine. Any thread may call this."""
        with self._closing:
            self.server.close()
            self.server.verified.weights.close()

    def serves(self, wanted: Wanted) -> bool:
        """Return whether a new request may use it. A chat model's context may be larger."""
        own = self.wanted
        if self.leaving or replace(own, context=wanted.context) != wanted:
            return False
        if own.context == wanted.context:
            return True
        if not self.loaded or self.engine.embedder:
            return False
        if isinstance(wanted.context, int):
            longest = longest_context(self.server.verified)
            return self.engine.context >= min(wanted.context, longest)
        return self.engine.context >= self.usual_context

    def promise(self) -> Promise:
        return Promise(self.server.placement, self.server.child.private_memory())
