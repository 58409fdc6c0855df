"""Loads models through the guard when requests need them, and unloads them again.

Models load one at a time, in the order in which they were asked for. A model that must make room
takes no new request, and is unloaded when its last one ends. A request holds one model at most, so
no request waits for ever, and no answer is cut short.

The engine takes the memory of every slot at its start. So a chat model is loaded with one, and is
loaded again with more when two requests need it at once. It is also loaded again to change its
number of threads, when other programs stay busy and when they have finished.
"""

import asyncio
import gc
import math
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from veizik.engine.launch import LaunchOptions
from veizik.engine.server import Server, apply_settings, machine_for
from veizik.guard.verify import VerifiedModel
from veizik.model.kinds import CHAT
from veizik.serve import prompt_caches
from veizik.serve.engine import EngineInfo
from veizik.serve.errors import NoRoomError, for_log
from veizik.serve.pool.ledger import choose_evictions, machine_after
from veizik.serve.pool.resident import Resident, Wanted
from veizik.serve.pool.settings import PoolSettings
from veizik.serve.pool.sizing import Demand, base_load
from veizik.serve.pool.threads import ThreadFit
from veizik_base.errors import MachineError, NotAllowedError, VeizikError
from veizik_base.report import Reporter, plural

_T = TypeVar("_T")
# The engine continues a last message from the assistant only when a request asks for that.
_LAUNCH = LaunchOptions(arguments=("--no-prefill-assistant", "--no-slots"), suit_load=False)
# After a longer wait for room, the guard's check is too old to start an engine on.
_FRESH_SECONDS = 1
# Each check of a model outside the plan asks the licence service, so its refusal is kept a while.
_REFUSAL_SECONDS = 5
# A request that comes just as another ends, or is cancelled, does not call for more slots.
_OVERLAP_SECONDS = 0.1


class Loader:
    def __init__(
        self, settings: PoolSettings, verify: Callable[[Wanted], VerifiedModel], reporter: Reporter
    ) -> None:
        self._settings, self._verify, self._reporter = settings, verify, reporter
        self.residents: list[Resident] = []
        self.on_load: Callable[[], None] = lambda: None
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._refusals: dict[str, tuple[float, NotAllowedError]] = {}
        self._last_warning = ""  # A pinned model's load may fail again and again.
        self.closed = False

    @property
    def loaded(self) -> list[Resident]:
        return [resident for resident in self.residents if resident.loaded]

    def get(self, wanted: Wanted) -> Resident:
        """Return the model that serves `wanted`, and start to load it if there is none."""
        self.drop_broken()
        for resident in self.residents:
            if resident.serves(wanted):
                return resident
        until, refusal = self._refusals.get(wanted.key, (0, None))
        if refusal and time.monotonic() < until:
            raise copy(refusal)
        resident = Resident(wanted)
        self.residents.append(resident)
        self._spawn(self._load(resident))
        return resident

    def load_first(self, wanted: Wanted, verified: VerifiedModel) -> Resident:
        """Load a model before the event loop runs, and block until it is loaded."""
        resident = Resident(wanted)
        self._start_if_room(resident, verified, [])
        resident.finish_loading()
        self.residents.append(resident)
        return resident

    async def use(self, wanted: Wanted, stack: ExitStack) -> Resident:
        """Return a loaded model that serves `wanted`, and is in use until `stack` is closed."""
        await self._wait_for_other_loads(wanted)
        resident = self.get(wanted)
        if threads := resident.better_threads():
            resident = self._replace(resident, f"{plural(threads, 'thread')} would now be quicker")
            resident.threads = threads
        if resident.users and resident.can_grow and resident.loaded:
            with suppress(TimeoutError):
                await asyncio.wait_for(resident.unused.wait(), _OVERLAP_SECONDS)
            resident = self.get(wanted)
        second = resident.users > 0
        stack.enter_context(resident.in_use())
        await resident.until_loaded()
        if second and resident.can_grow:
            stack.close()
            reason = "requests came at once, so it is loaded with more slots"
            resident = self._replace(resident, reason)
            resident.crowded = True
            stack.enter_context(resident.in_use())
            await resident.until_loaded()
        return resident

    def _replace(self, old: Resident, reason: str) -> Resident:
        self.unload(old, reason)
        new = self.get(old.wanted)
        new.crowded, new.threads, new.keep_seconds = old.slots > 1, old.threads, old.keep_seconds
        return new

    async def _wait_for_other_loads(self, wanted: Wanted) -> None:
        """Wait while the model loads with other settings, since it may then serve `wanted` too."""
        if not any(resident.serves(wanted) for resident in self.residents):
            for resident in list(self.residents):
                if resident.wanted.key == wanted.key and not resident.leaving:
                    await resident.settled.wait()

    def unload(self, resident: Resident, reason: str) -> None:
        """Unload a model once it has no users. It takes no new ones."""
        if not resident.leaving:
            resident.leaving = True
            self._spawn(self._unload(resident, reason))

    def drop_broken(self) -> None:
        """Forget each model whose engine died or whose weights changed, so that it loads afresh."""
        for resident in self.loaded:
            if resident.leaving or self.closed:
                continue
            if change := resident.weights_change():
                self._reporter.warn(f"{resident.wanted.key}: {change.message}")
                self._spawn(in_thread(resident.close))  # No open answer can succeed now.
                self.unload(resident, "its weights had changed")
            elif resident.ended:
                failure = resident.server.child.failure("serving")
                self._reporter.warn(f"{resident.wanted.key}: {failure.message}")
                self.unload(resident, "its engine had stopped")

    def save_prompts_if_idle(self) -> None:
        for resident in self.loaded:
            if (caches := resident.engine.caches) and not resident.leaving:
                self._spawn(caches.save_during_pause(resident.idle_seconds))

    async def save_prompts(self) -> None:
        """Save what every engine has read, and wait until it is on the disk."""
        for caches in filter(None, [each.engine.caches for each in self.loaded]):
            await caches.save()
            await caches.until_written()

    def close(self) -> None:
        """End every engine, and load no more. Any thread may call this."""
        self.closed = True
        for resident in self.loaded:
            resident.close()

    async def _load(self, resident: Resident) -> None:
        key = resident.wanted.key
        try:
            async with self._turn:
                await self._start(resident)
                resident.finish_loading()
        except Exception as failure:
            if isinstance(failure, NotAllowedError):
                self._refusals[key] = time.monotonic() + _REFUSAL_SECONDS, copy(failure)
            if isinstance(failure, VeizikError) and resident.users:
                warning = for_log(f"{key} was not loaded.", failure)
                if warning != self._last_warning:
                    self._reporter.warn(warning)
                self._last_warning = warning
            resident.failure = failure
            self.residents.remove(resident)
            resident.settled.set()
            resident.gone.set()
            return
        self._last_warning = ""
        self.on_load()
        loaded = resident.server.describe()
        self._reporter.note(
            f"Loaded {key} on {loaded.placement}; {loaded.mode} mode; "
            f"{loaded.context:,} tokens a request, {resident.slots} at once."
        )

    async def _start(self, resident: Resident) -> None:
        wanted, verified = resident.wanted, None
        while True:
            if self.closed:
                raise MachineError("The server is stopping.", "Start it again.")
            if not resident.users:
                raise MachineError("No request waits for the model any more.")
            if verified is None:
                resident.phase = "checking"
                verified = await in_thread(lambda: self._verify(wanted))
                checked = time.monotonic()
                continue
            resident.phase = "loading"
            victims = await in_thread(partial(self._start_if_room, resident, verified, self.loaded))
            if not victims:
                break
            resident.phase = "waiting"
            for victim in victims if resident.users else ():
                self.unload(victim, f"{wanted.key} needs its place")
            if busy := ", ".join(victim.wanted.key for victim in victims if victim.users):
                self._reporter.note(f"{wanted.key} waits for {busy} to finish answering.")
            # An evicted model may free less than was planned for it, so the plan is made again.
            await _wait_for_room(resident, victims)
            if busy and time.monotonic() - checked > _FRESH_SECONDS:
                verified = None
        if self.closed:
            resident.close()

    def _start_if_room(
        self, resident: Resident, verified: VerifiedModel, loaded: list[Resident]
    ) -> list[Resident]:
        """Start the engine, or else return the models to unload for it. Raise NoRoomError."""
        # An engine that ends between these readings counts twice, so `Server` checks again.
        promises, wanted = {each: each.promise() for each in loaded}, resident.wanted
        machine, promised = machine_for(verified, base_load(self._settings)), [*promises.values()]
        try:
            empty = machine_after(machine, (), promised)
            demand = Demand(verified, self._settings, wanted.context, empty)
        except MachineError as cause:
            raise NoRoomError(cause.message, cause.hint) from cause

        def enough(gone: list[Resident]) -> bool:
            kept = [each for each in loaded if each not in gone]
            after = machine_after(machine, [promises[r] for r in kept], [promises[r] for r in gone])
            same = [each for each in kept if each.wanted.key == wanted.key]
            # An engine with too few slots may finish its answer beside the one that replaces it.
            beside = same and resident.crowded and demand.load_on(after).slots
            return (
                len(kept) - len(same) < (self._settings.max_models or math.inf)
                and all(
                    each.users and each.slots < each.most_slots <= (beside or 0) for each in same
                )
                and demand.is_met_by(after)
            )

        in_order = sorted(loaded, key=lambda r: (not r.leaving, r.users > 0, r.last_used))
        if victims := choose_evictions(in_order, enough):
            return victims
        load = demand.load_on(machine_after(machine, promised, ()))
        chats, settings = verified.model.kind == CHAT, self._settings
        alone = resident.users < 2 and not resident.crowded
        if chats and alone and not (settings.slots or settings.model):
            resident.most_slots, load = load.slots, replace(load, slots=1)
        usual, began = load, time.monotonic()
        load = replace(load, threads=load.threads or resident.threads)
        reserved = sum(each.outstanding for each in promised)
        apart = prompt_caches.engine_arguments(verified, shared=wanted.shared) if chats else ()
        launch = replace(_LAUNCH, arguments=_LAUNCH.arguments + apart)
        resident.server = server = Server(verified, load, launch, self._reporter, reserved)
        try:
            saves = settings.save_prompts
            on_disk = verified.config.save_prompts if saves is None else saves
            caches = prompt_caches.PromptCaches(server, on_disk=on_disk) if chats else None
            resident.engine = EngineInfo.inspect(server, caches)
        except BaseException:
            resident.close()
            raise
        resident.usual_context = demand.usual_context
        if chats and not (usual.threads or settings.model or server.placement.gpus):
            most = apply_settings(verified, usual, machine).threads or machine.threads
            threads, seconds = server.placement.threads, time.monotonic() - began
            resident.thread_fit = ThreadFit(server.child.pid, threads, most, seconds)
        return []

    async def _unload(self, resident: Resident, reason: str) -> None:
        await resident.settled.wait()
        if not resident.loaded:
            return
        if resident.users:
            await resident.unused.wait()
        try:
            if resident.engine.caches:
                await resident.engine.caches.save()
            await in_thread(resident.close)
        finally:
            self.residents.remove(resident)
            resident.gone.set()
        gc.collect()  # Each load leaves cycles, and too few to set off a full collection.
        self._reporter.note(f"Unloaded {resident.wanted.key}: {reason}.")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


async def in_thread(work: Callable[[], _T]) -> _T:
    """Run `work` in a thread that, unlike an executor's, does not delay the process's exit."""
    outcome: Future[_T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as failure:
            outcome.set_exception(failure)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)


async def _wait_for_room(resident: Resident, victims: list[Resident]) -> None:
    """Wait until the victims are gone, or until no request waits for `resident` any more."""
    while resident.users and (left := [each for each in victims if not each.gone.is_set()]):
        waits = [asyncio.create_task(event.wait()) for event in (left[0].gone, resident.unused)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
