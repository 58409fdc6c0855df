"""Gives each request its model, and keeps that model loaded while the request uses it.

A server that was given one model is a pool whose only model is loaded at the start, and stays.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache

from veizik.device.watcher import LeaseWatcher
from veizik.model.kinds import CHAT, EMBEDDING, RERANK
from veizik.model.settings import with_sampling
from veizik.serve.chat import Reasoning
from veizik.serve.engine import EngineInfo
from veizik.serve.errors import ApiError, from_veizik_error, try_later
from veizik.serve.library import Library, LibraryReader, Offer
from veizik.serve.loader import Loader, in_thread
from veizik.serve.options import ServeOptions
from veizik.serve.resident import Resident, Wanted
from veizik.serve.sizing import DEFAULT_SLOTS
from veizik.serve.supervisor import Supervisor
from veizik_base.errors import UnavailableError, UsageError, VeizikError
from veizik_base.report import Reporter

_MAX_BODY, _MAX_BODY_WITH_IMAGES = 8_000_000, 64_000_000
_ROUTES = {CHAT: "/v1/chat/completions", EMBEDDING: "/v1/embeddings", RERANK: "/v1/rerank"}
_SECONDS_BETWEEN_CHECKS = 1
# Weights can appear in the Hugging Face cache, or vanish from a disk, with no record changing.
_SECONDS_BETWEEN_READINGS = 10


@dataclass(frozen=True, kw_only=True)
class HeldModel:
    """A loaded model, as one request sees it."""

    engine: EngineInfo
    reasoning: Reasoning
    resident: Resident
    refusal: Callable[[], ApiError | None]
    release: Callable[[], None]  # lets the model be unloaded before the end of `Pool.use`

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Wait for one of the engine's slots, and hold it while the block runs."""
        async with self.resident.queue.slot():
            if refusal := self.refusal():
                raise refusal
            yield


class Pool:
    """The models of one server."""

    def __init__(
        self,
        options: ServeOptions,
        source: Library | LibraryReader,
        loader: Loader,
        lease: LeaseWatcher,
        reporter: Reporter,
    ) -> None:
        self._options, self._source, self.loader, self.lease = options, source, loader, lease
        self.warn_once = lru_cache(reporter.warn)
        self.open = 0  # requests, from their first byte to their last
        self.sole: Resident | None = None  # the model of a server that was given one
        self.stopping = False
        self._reading = asyncio.Lock()
        self._read_at = time.monotonic()

    def keep(self, supervisor: Supervisor) -> None:
        """Make a running engine the pool's only model."""
        self.sole = Resident(Wanted(key=supervisor.engine.model.key))
        self.sole.finish_loading(supervisor)
        self.loader.residents.append(self.sole)

    @property
    def max_body(self) -> int:
        images = self.sole is None or self.sole.supervisor.engine.vision
        return _MAX_BODY_WITH_IMAGES if images else _MAX_BODY

    @property
    def slots(self) -> int:
        return sum(resident.queue.slots for resident in self.loader.loaded)

    def refusal(self, resident: Resident | None = None) -> ApiError | None:
        """Return the error to answer with if the server, or that model, takes no request now."""
        if self.lease.error:
            return from_veizik_error(self.lease.error)
        resident = resident or self.sole
        return resident.supervisor.refusal() if resident else None

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Count a request as open while the block runs. Raise ApiError if none can be taken now."""
        if refusal := self.refusal():
            raise refusal
        slots, waiting = self.slots or self._options.slots or DEFAULT_SLOTS[0], self._options.queue
        if self.open >= slots + waiting:
            raise try_later(
                "server_busy",
                f"The server already has {self.open} requests (--slots {slots} and "
                f"--queue {waiting}).",
            )
        self.open += 1
        try:
            yield
        finally:
            self.open -= 1

    async def library(self, *, at_most_seconds_old: float = math.inf) -> Library:
        source = self._source
        if isinstance(source, Library):
            return source

        def stale() -> bool:
            return source.outdated or time.monotonic() - self._read_at > at_most_seconds_old

        if stale():
            async with self._reading:
                if stale():
                    await in_thread(source.read)
                    self._read_at = time.monotonic()
        return source.library

    async def find(self, name: str) -> Offer:
        """Return the model of that name. Raise VeizikError if it is not on offer."""
        try:
            return (await self.library()).find(name)
        except VeizikError:
            return (await self.library(at_most_seconds_old=1)).find(name)

    @asynccontextmanager
    async def use(self, name: str, kind: str) -> AsyncIterator[HeldModel]:
        """Hold a model while the block runs, loading it if need be. Raise ApiError on failure."""
        async with AsyncExitStack() as stack:
            try:
                offer = await self.find(name)
                if (model := offer.model).kind != kind:
                    route = _ROUTES.get(model.kind, "another route")
                    message = f"{model.key} is for {model.kind}. Send it requests at {route}."
                    raise ApiError(400, "wrong_model_kind", message, "model")
                try:
                    held = await stack.enter_async_context(self.hold(offer, self.wanted(offer)))
                except UsageError as cause:  # The fault is the server's, and may name its files.
                    raise UnavailableError(
                        f"{model.key} can't be loaded with the server's settings. Its log says why."
                    ) from cause
            except VeizikError as cause:
                raise from_veizik_error(cause) from None
            yield held

    def wanted(self, offer: Offer) -> Wanted:
        """Return what a request for this model needs. Flags come before config.toml."""
        context = self._options.context if offer.model.kind == CHAT else None
        return Wanted(
            key=offer.model.key,
            revision=offer.revision,
            mode=self._options.mode or offer.settings.mode,
            context=context or offer.settings.context,
        )

    @asynccontextmanager
    async def hold(self, offer: Offer, wanted: Wanted) -> AsyncIterator[HeldModel]:
        """Hold a model while the block runs. Raise the VeizikError that kept it from loading."""
        await self.loader.wait_for_other_loads(wanted)
        resident = self.sole or self.loader.get(wanted)
        with ExitStack() as stack:
            resident.add_user()
            stack.callback(resident.remove_user)
            await resident.settled.wait()
            if resident.failure:
                raise resident.failure
            if refusal := self.refusal(resident):
                raise refusal
            yield HeldModel(
                engine=self._engine_for(resident.supervisor.engine, offer, wanted),
                reasoning=self._options.reasoning,
                resident=resident,
                refusal=lambda: self.refusal(resident),
                release=stack.close,
            )

    def _engine_for(self, engine: EngineInfo, offer: Offer, wanted: Wanted) -> EngineInfo:
        """Return the engine with the settings of the name that a request used."""
        engine = replace(
            engine,
            model=with_sampling(offer.model, offer.settings),
            system=offer.settings.system,
            limit_is_ceiling=self.sole is None,
        )
        if not self.sole and isinstance(wanted.context, int) and wanted.context < engine.context:
            return replace(engine, context=wanted.context, stops_at_context=False)
        return engine

    def context_of(self, offer: Offer) -> int | None:
        """Return the tokens that a request may use, or None until a load has settled that."""
        wanted = self.wanted(offer)
        for resident in self.loader.loaded:
            if resident is self.sole or resident.serves(wanted):
                return self._engine_for(resident.supervisor.engine, offer, wanted).context
        return None

    async def tend(self) -> None:
        """Keep unloading the models that are idle, replaced, removed, withdrawn or unlicensed.

        The one model of a server that was given one stays loaded, and is refused if withdrawn.
        """
        source = self._source
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
            for resident in self.loader.loaded:
                resident.supervisor.check_withdrawal()
            if not isinstance(source, LibraryReader):
                continue
            age = _SECONDS_BETWEEN_READINGS if self.loader.loaded else math.inf
            library = await self.library(at_most_seconds_old=age)
            self.lease.follow(source.engine.installed, ())
            self.loader.drop_ended()
            for resident in self.loader.loaded:
                if not source.engine_usable:
                    self.loader.unload(resident, "its engine may no longer be used")
                elif reason := self._reason_to_unload(resident, library):
                    self.loader.unload(resident, reason)

    def _reason_to_unload(self, resident: Resident, library: Library) -> str:
        key, verified = resident.wanted.key, resident.supervisor.server.verified
        if resident.idle_seconds > self._options.idle_seconds:
            return "it was idle"
        if resident.supervisor.withdrawal:
            return "it or the engine was withdrawn"
        if key not in library.revisions:
            return "it was removed"
        if library.revisions[key] != resident.wanted.revision:
            return "it or the engine was updated"
        try:
            covered = self.lease.covers(verified.licensed_as)
        except VeizikError:  # The lease's watcher reports the cause.
            return "the licence can't be checked"
        return "" if covered else "the licence no longer covers it"
