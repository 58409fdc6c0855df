"""Gives each request its model, and keeps that model loaded while the request uses it.

A pool whose settings name a model offers no other, and pins it: it is loaded at the start, is
loaded again whenever its engine ends, and has exactly the context that it was started with.

An engine that was started for one caller never serves another: a second caller has it replaced.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache

from veizik.device.lease import obtain_lease
from veizik.device.watcher import LeaseWatcher
from veizik.engine import devices, saved_prompts
from veizik.engine.server import check_system_config, require_context
from veizik.engine.start import verified_model
from veizik.guard.engine import check_engine
from veizik.guard.verify import ModelRequest, VerifiedModel
from veizik.model.context import DEFAULT_CONTEXT
from veizik.model.kinds import CHAT, EMBEDDING, RERANK
from veizik.model.modes import find_mode
from veizik.model.settings import with_sampling
from veizik.serve.engine import EngineInfo, Trace
from veizik.serve.errors import ApiError, from_veizik_error, try_later
from veizik.serve.pool.library import Library, LibraryReader, Offer
from veizik.serve.pool.loader import Loader, in_thread
from veizik.serve.pool.resident import Resident, Wanted
from veizik.serve.pool.settings import PoolSettings
from veizik.serve.pool.sizing import DEFAULT_SLOTS
from veizik.site import Site
from veizik_base.errors import (
    InputError,
    IntegrityError,
    MachineError,
    NotActivatedError,
    NotAllowedError,
    UnavailableError,
    UsageError,
    VeizikError,
)
from veizik_base.report import Reporter

_MAX_BODY, _MAX_BODY_WITH_IMAGES = 8_000_000, 64_000_000
_ROUTES = {CHAT: "/v1/chat/completions", EMBEDDING: "/v1/embeddings", RERANK: "/v1/rerank"}
_SECONDS_BETWEEN_CHECKS = 1
# Weights can appear in the Hugging Face cache, or vanish from a disk, with no record changing.
_SECONDS_BETWEEN_READINGS = 10
_IDLE_SECONDS = 300
_SECONDS_BETWEEN_TRIMS = 3600
_STARTS_TO_TRY = 3
# The pause before a restart grows for as long as each engine dies before it is stable.
_STABLE_SECONDS, _MAX_PAUSE_SECONDS = 60, 30


@dataclass(frozen=True, kw_only=True)
class HeldModel:
    """A loaded model, as one request sees it."""

    engine: EngineInfo
    resident: Resident
    require_ready: Callable[[], Awaitable[None]]
    release: Callable[[], None]  # lets the model be unloaded before the end of `Pool.use`

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Wait for one of the engine's slots, and hold it. Every answer is made in this block."""
        async with self.resident.slot():
            await self.require_ready()
            yield


class Pool:
    """The models of one server. Making it runs the checks of a start, and loads nothing."""

    def __init__(self, site: Site, settings: PoolSettings, reporter: Reporter) -> None:
        self._site, self._settings, self._reporter = site, settings, reporter
        self.warn_once = lru_cache(reporter.warn)
        self.loader = Loader(settings, self._verify, reporter)
        self.open = 0  # requests, from their first byte to their last
        self.pinned: Resident | None = None  # the pinned model's latest load
        self.stopping = False
        self._first_caller: str | None = None
        self._shared = settings.many_callers
        self._reading = asyncio.Lock()
        self._read_at = time.monotonic()
        self._source: Library | LibraryReader
        self._first: VerifiedModel | None = None
        if settings.model is None:
            self._source = self._check_machine()
            self.lease = LeaseWatcher(site, self._source.engine.installed, (), reporter.warn)
        else:
            self._first = first = self._verify(Wanted(key=settings.model, mode=settings.mode))
            if isinstance(settings.context, int):
                require_context(first, settings.context)
            self._source = Library.of_one(first, settings.model)
            self.lease = LeaseWatcher(
                site, first.engine.installed, first.licensed_as, reporter.warn
            )
        self.lease.require()  # The metrics show this lease until the first periodic check.

    def _verify(self, wanted: Wanted) -> VerifiedModel:
        settings = self._settings
        return verified_model(
            self._site,
            ModelRequest(
                settings.model or wanted.key,
                weights=settings.weights,
                mode=wanted.mode,
                vision="if-present",
                kind=None,
                use_settings=settings.model is not None,
                check_options=settings.check_applies,
            ),
            self._reporter,
        )

    def _check_machine(self) -> LibraryReader:
        """Make the guard's checks that hold for every model, so that a start fails at once."""
        site, mode, gpu = self._site, self._settings.mode, self._settings.gpu
        if mode is not None:
            find_mode(mode)
        reader = LibraryReader(site, self.warn_once)
        if gpu is not None:
            devices.probe(reader.engine, site, gpu).choose_gpus(gpu)
        obtain_lease(site, reader.engine.installed, (), self._reporter)
        check_system_config()
        return reader

    def load_pinned(self) -> None:
        """Load the model that the settings name, if they do. Call this before the event loop."""
        if first := self._first:
            context = self._settings.context or first.settings.context or DEFAULT_CONTEXT
            mode, shared = self._settings.mode, self._shared and first.model.kind == CHAT
            wanted = Wanted(key=first.model.key, mode=mode, context=context, shared=shared)
            self.pinned = self.loader.load_first(wanted, first)
            self.pinned.wanted = replace(wanted, context=self.pinned.engine.context)

    def close(self) -> None:
        self.loader.close()
        self.lease.close()

    @property
    def max_body(self) -> int:
        return _MAX_BODY if self.pinned and not self.pinned.engine.vision else _MAX_BODY_WITH_IMAGES

    @property
    def slots(self) -> int:
        return sum(resident.most_slots for resident in self.loader.loaded)

    def refusal(self, resident: Resident | None = None) -> ApiError | None:
        """Return the error to answer with if the server, or that model, takes no request now."""
        if self.lease.error:
            return from_veizik_error(self.lease.error)
        resident = resident or self.pinned
        return resident.refusal() if resident else None

    async def require_ready(self, resident: Resident | None = None) -> None:
        """Raise any `refusal`. After a suspension, first check the lease and try to renew it."""
        if self.lease.overdue and not self.lease.error:
            try:
                await in_thread(self.lease.require)
            except VeizikError as cause:
                raise from_veizik_error(cause) from None
        if refusal := self.refusal(resident):
            raise refusal

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Count a request as open while the block runs. Raise ApiError if none can be taken now."""
        if refusal := self.refusal():
            raise refusal
        slots = self.slots or self._settings.slots or DEFAULT_SLOTS[0]
        waiting = self._settings.queue
        if self.open >= slots + waiting:
            self.warn_once(f"The queue is full, so requests get 503. --queue is {waiting}.")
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
    async def use(
        self, name: str, kind: str, caller: str, trace: Trace | None = None
    ) -> AsyncIterator[HeldModel]:
        """Hold a model while the block runs, loading it if need be. Raise ApiError on failure."""
        async with AsyncExitStack() as stack:
            try:
                offer = await self.find(name)
                if (model := offer.model).kind != kind:
                    route = _ROUTES.get(model.kind, "another route")
                    message = f"{model.key} is for {model.kind}. Send it requests at {route}."
                    raise ApiError(400, "wrong_model_kind", message, "model")
                try:
                    held = await stack.enter_async_context(
                        self.hold(offer, self.wanted(offer), caller, trace)
                    )
                except UsageError as cause:  # The fault is the server's, and may name its files.
                    raise UnavailableError(
                        f"{model.key} can't be loaded with the server's settings. Its log says why."
                    ) from cause
            except VeizikError as cause:
                raise from_veizik_error(cause) from None
            yield held

    def wanted(self, offer: Offer) -> Wanted:
        """Return what a request for this model needs. Flags come before config.toml."""
        if self.pinned:
            return self._for_callers(self.pinned.wanted, offer.model.kind)
        context = self._settings.context if offer.model.kind == CHAT else None
        wanted = Wanted(
            key=offer.model.key,
            revision=offer.revision,
            mode=self._settings.mode or offer.settings.mode,
            context=context or offer.settings.context,
        )
        return self._for_callers(wanted, offer.model.kind)

    def _for_callers(self, wanted: Wanted, kind: str) -> Wanted:
        """Only a chat model has a prompt cache to keep apart."""
        return replace(wanted, shared=self._shared and kind == CHAT)

    @asynccontextmanager
    async def hold(
        self, offer: Offer, wanted: Wanted, caller: str, trace: Trace | None = None
    ) -> AsyncIterator[HeldModel]:
        """Hold a model while the block runs. Raise the VeizikError that kept it from loading."""
        if offer.model.kind == CHAT:
            self._first_caller = self._first_caller or caller
            self._shared |= caller != self._first_caller
        wanted = self._for_callers(wanted, offer.model.kind)
        trace = trace or Trace()
        trace.model = offer.model.key
        with ExitStack() as stack:
            resident = await self.loader.use(wanted, stack)
            trace.progress.phase = "waiting"
            await self.require_ready(resident)
            engine = self._engine_for(resident.engine, offer, wanted)
            yield HeldModel(
                engine=replace(engine, caller=caller, trace=trace),
                resident=resident,
                require_ready=lambda: self.require_ready(resident),
                release=stack.close,
            )

    def _engine_for(self, engine: EngineInfo, offer: Offer, wanted: Wanted) -> EngineInfo:
        """Return the engine with the settings of the name that a request used."""
        asked = self._settings.thinks
        engine = replace(
            engine,
            model=with_sampling(offer.model, offer.settings),
            settings=offer.settings,
            thinks=engine.thinks if None in (asked, engine.thinks) else asked,
            max_thinking=self._settings.max_thinking,
            limit_is_ceiling=self.pinned is None,
        )
        if isinstance(wanted.context, int) and wanted.context < engine.context:
            return replace(engine, context=wanted.context, stops_at_context=False)
        return engine

    def context_of(self, offer: Offer) -> int | None:
        """Return the tokens that a request may use, or None until a load has settled that."""
        wanted = self.wanted(offer)
        for resident in self.loader.loaded:
            if resident.serves(wanted):
                return self._engine_for(resident.engine, offer, wanted).context
        return None

    async def tend(self) -> None:
        """Keep unloading the models that are idle, replaced, removed, withdrawn or unlicensed.

        A pinned model stays loaded, and is refused if it is withdrawn.
        """
        source = self._source
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
            for resident in self.loader.loaded:
                resident.check_withdrawal(self._reporter.warn)
            self.loader.drop_broken()
            self.loader.save_prompts_if_idle()
            if not isinstance(source, LibraryReader):
                continue
            age = _SECONDS_BETWEEN_READINGS if self.loader.loaded else math.inf
            library = await self.library(at_most_seconds_old=age)
            self.lease.follow(source.engine.installed, ())
            for resident in self.loader.loaded:
                if not source.engine_usable:
                    self.loader.unload(resident, "its engine may no longer be used")
                elif reason := self._reason_to_unload(resident, library):
                    self.loader.unload(resident, reason)

    async def expire_saved_prompts(self) -> None:
        while True:
            await in_thread(lambda: saved_prompts.trim(self._site))
            await asyncio.sleep(_SECONDS_BETWEEN_TRIMS)

    async def keep_pinned(self) -> None:
        """Load a pinned model again whenever its engine ends. Raise the error that prevents it.

        Weights that fail their check are tried until they have been restored or imported again.
        """
        pause, failures = 0.0, 0
        while self.pinned:
            started = time.monotonic()
            await in_thread(self.pinned.server.child.ended.wait)
            self.loader.drop_broken()
            if time.monotonic() - started > _STABLE_SECONDS:
                pause = 0
            await asyncio.sleep(pause)
            pause = min(2 * pause + 1, _MAX_PAUSE_SECONDS)
            while self.lease.error:
                await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
            if self.loader.closed:
                return
            began = time.monotonic()
            try:
                wanted = self._for_callers(self.pinned.wanted, self.pinned.engine.model.kind)
                with (resident := self.loader.get(wanted)).in_use():
                    await resident.until_loaded()
            except (NotActivatedError, NotAllowedError):
                pause = _SECONDS_BETWEEN_CHECKS  # The licence may yet come back.
            except (IntegrityError, InputError):
                await in_thread(lambda: check_engine(self._site))
                # Each try may hash the weights, which must not keep the machine busy.
                pause = min(1 + 5 * (time.monotonic() - began), _MAX_PAUSE_SECONDS)
            except MachineError:
                if (failures := failures + 1) == _STARTS_TO_TRY:
                    raise
            else:
                self.pinned, failures, verified = resident, 0, resident.server.verified
                self.lease.follow(verified.engine.installed, verified.licensed_as)

    def seconds_left(self, resident: Resident) -> float:
        """Return how much longer a model may stay idle. No client can outlast an --idle."""
        limits = [
            it for it in (self._settings.idle_seconds, resident.keep_seconds) if it is not None
        ]
        return (
            math.inf if self.pinned else min(limits, default=_IDLE_SECONDS) - resident.idle_seconds
        )

    async def unload(self, key: str, reason: str) -> bool:
        """Unload a model once its requests have ended. Return whether it was loaded."""
        residents = [each for each in self.loader.residents if each.wanted.key == key]
        for resident in residents:
            self.loader.unload(resident, reason)
        for resident in residents:
            await resident.gone.wait()
        return bool(residents)

    def _reason_to_unload(self, resident: Resident, library: Library) -> str:
        key, verified = resident.wanted.key, resident.server.verified
        if self.seconds_left(resident) < 0:
            return "it was idle"
        if resident.withdrawal:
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
