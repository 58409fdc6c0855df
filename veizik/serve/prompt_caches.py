"""Gives each request the slot or the saved state that is closest to its prompt.

Left to itself, the engine starts a prompt from the closest text that anyone has sent, and both the
count of cached tokens and the time show how close that was. So each request names its slot, and a
slot is emptied before it passes to another caller, which is an account or a key. A state that is
displaced is kept in memory, and states go to disk while the engine is idle and before it ends.
"""

import asyncio
import io
import os
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from veizik.engine.memory.footprint import NGRAM_DRAFT
from veizik.engine.progress import Progress
from veizik.engine.protocol import Json
from veizik.engine.saved_prompts import (
    SavedPrompts,
    Unsaved,
    restore_requests,
    shared_start,
    usefulness,
    worth_searching,
)
from veizik.engine.server import Server
from veizik.guard.verify import VerifiedModel
from veizik.guard.weights import WeightsChangedError
from veizik.serve import upstream
from veizik.serve.errors import ApiError
from veizik_base.platform.files import open_passing

# As in the engine: a prompt that shares less than this part of itself takes the oldest slot.
_LEAST_SHARED = 0.1
_LONG_TEXT = 1024  # bytes that are worth keeping a state for
# Keeping a state delays the next answer, so one that is this quick to read again is dropped.
_FEW_TOKENS, _QUICK_READ_SECONDS = 128, 0.25
# A request that was cancelled while the engine tokenised it still reaches its slot afterwards.
_SETTLE_SECONDS = 1
# After a short pause, only a state with much that is new is saved.
_SHORT_PAUSE_SECONDS, _LONG_PAUSE_SECONDS = 1, 30
_SAVE_TIMEOUT_SECONDS = 30


def engine_arguments(verified: VerifiedModel, *, shared: bool) -> tuple[str, ...]:
    """Return the options without which the engine would carry text from one slot to another."""
    # With the first two, a request that names its slot never meets the engine's host cache.
    options = "--slot-prompt-similarity 0 --no-cache-idle-slots --slot-save-path ."
    if shared and verified.mode.speculate and not verified.weights.header.mtp:
        # ngram-mod drafts from every slot's text, and a right draft shows in the time.
        options += " --spec-ngram-mod-n-max 0 --spec-type ngram-simple"
        options += f" --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m {NGRAM_DRAFT}"
    return tuple(options.split())


@cache
def _writer(model: str) -> ThreadPoolExecutor:
    """Return the thread that writes a model's files, which outlasts each of its engines."""
    return ThreadPoolExecutor(1)


@dataclass(frozen=True)
class _Prompt:
    caller: str
    text: bytes
    unsaved: Unsaved = field(default_factory=Unsaved, compare=False)

    def shared_with(self, other: "_Prompt | None") -> int:
        """Return the length of the start that both have, which is 0 between callers."""
        return shared_start(self.text, other.text) if other and other.caller == self.caller else 0

    def use_of(self, other: "_Prompt | None") -> float:
        return usefulness(other.text, self.text) if other and other.caller == self.caller else 0


@dataclass
class _Slot:
    number: int
    prompt: _Prompt | None = None  # None if the slot is new, or a hand-over was interrupted
    settled_at: float = 0


class PromptCaches:
    """Chooses each request's slot, and keeps displaced states in place of the host cache."""

    def __init__(self, server: Server, *, on_disk: bool) -> None:
        self._server, self._limit = server, server.placement.prompt_cache_mib << 20
        slots = server.load_options.slots
        self._free = [_Slot(number) for number in range(slots)]  # the longest unused first
        self.answers: dict[int, Progress] = {}  # by the number of each busy slot
        self._most_tokens, self._best_rate = 0, 1.0  # of the prompts so far
        self._displaced: dict[_Prompt, bytes] = {}  # the oldest first
        self._too_long: dict[str, int] = {}  # by caller, a length whose state was over the limit
        self._disk = SavedPrompts(server) if on_disk else None
        self._writer = _writer(server.verified.model.key)
        self._earlier_writes = self._writer.submit(bool)  # those of the model's last engine
        self._saving = asyncio.Lock()

    @property
    def reading_seconds(self) -> float:
        """About how long the longest prompt would take to read again."""
        return self._most_tokens / self._best_rate

    @asynccontextmanager
    async def slot_for(
        self, caller: str, text: bytes, progress: Progress, *, on_disk: bool = True
    ) -> AsyncIterator[int]:
        """Yield a slot that holds only the caller's text. Call this within `HeldModel.slot`."""
        prompt = _Prompt(caller, text)
        known = [*(slot.prompt for slot in reversed(self._free)), *self._displaced]
        closest = max(known, key=prompt.use_of)
        if prompt.shared_with(closest) <= min(_LEAST_SHARED * len(text), _LONG_TEXT):
            closest = None
        holding = (slot for slot in self._free if closest and slot.prompt is closest)
        slot = next(holding, self._free[0])
        self._free.remove(slot)
        self.answers[slot.number], progress.phase = progress, "restoring"
        try:
            await self._prepare(slot, prompt, closest, self._disk if on_disk else None)
            progress.phase = "reading"
            yield slot.number
        except BaseException:
            slot.settled_at = time.monotonic() + _SETTLE_SECONDS
            raise
        finally:
            if on_disk:  # Otherwise its total stays 0, so it is never worth saving.
                prompt.unsaved.add(progress)
            self._most_tokens = max(self._most_tokens, progress.prompt_tokens)
            self._best_rate = max(self._best_rate, progress.read_rate)
            del self.answers[slot.number]
            self._free.append(slot)

    async def _prepare(
        self, slot: _Slot, prompt: _Prompt, closest: _Prompt | None, disk: SavedPrompts | None
    ) -> None:
        state = self._displaced.pop(closest) if closest and closest is not slot.prompt else None
        saved, to_beat = None, prompt.use_of(closest)
        if disk and worth_searching(prompt.text, to_beat):
            await asyncio.shield(asyncio.wrap_future(self._earlier_writes))
            saved = await asyncio.to_thread(disk.closest, prompt.caller, prompt.text, to_beat)
        async with self._saving:
            old, slot.prompt = slot.prompt, None
        foreign = old is None or old.caller != prompt.caller
        if foreign:
            await asyncio.sleep(max(0, slot.settled_at - time.monotonic()))
        lost = len(old.text) - prompt.shared_with(old) if old else 0
        if old and (state or saved or lost > min(len(old.text) / 2, _LONG_TEXT)):
            await self._keep(slot, old)
        if foreign:
            await self._post(f"/slots/{slot.number}?action=erase", {})
        with self._file() as file:
            if disk and saved:
                if await asyncio.to_thread(disk.copy_out, prompt.caller, saved, file):
                    closest = None
                    await self._restore(slot, file)
            elif state:
                await asyncio.to_thread(file.write_bytes, state)
                await self._restore(slot, file)
        prompt.unsaved.tokens = closest.unsaved.tokens if closest else 0
        slot.prompt = prompt

    async def _restore(self, slot: _Slot, file: Path) -> None:
        for request in restore_requests(self._server, slot.number, file):
            await self._post(*request)

    async def _keep(self, slot: _Slot, prompt: _Prompt) -> None:
        # A total of 0 is unknown, as for a prompt that must stay off the disk.
        if 0 < prompt.unsaved.total < min(_FEW_TOKENS, self._best_rate * _QUICK_READ_SECONDS):
            return
        disk = self._disk if prompt.unsaved.worth_saving() else None
        if not disk and len(prompt.text) >= self._too_long.get(prompt.caller, self._limit):
            return
        with self._file() as file:
            if await self._dump(slot, file) > self._limit:
                self._too_long[prompt.caller] = len(prompt.text)
                if disk:  # It is too large for the memory.
                    self._writer.submit(disk.save, prompt.caller, prompt.text, open_passing(file))
                return
            state = await asyncio.to_thread(file.read_bytes)
            self._displaced.pop(prompt, None)  # An equal key would keep its own `unsaved`.
            self._displaced[prompt] = state
        while sum(len(it.text) + len(state) for it, state in self._displaced.items()) > self._limit:
            del self._displaced[next(iter(self._displaced))]

    async def save_during_pause(self, idle_seconds: float) -> None:
        if idle_seconds >= _SHORT_PAUSE_SECONDS and not self._saving.locked():
            await self.save(soon=idle_seconds < _LONG_PAUSE_SECONDS)

    async def save(self, *, soon: bool = False) -> None:
        """Hand the states that are worth a file to the writing thread. Stop if a request comes."""
        disk = self._disk
        if disk is None or self._server.frozen:
            return

        def write(prompt: _Prompt, state: BinaryIO) -> None:
            self._writer.submit(disk.save, prompt.caller, prompt.text, state)

        def take(prompt: _Prompt) -> bool:
            """Each state is tried once, so that a full disk costs little."""
            if due := not self.answers and prompt.unsaved.worth_saving(soon=soon):
                prompt.unsaved.tokens = 0
            return due

        with suppress(TimeoutError, WeightsChangedError):
            async with asyncio.timeout(_SAVE_TIMEOUT_SECONDS), self._saving:
                self._server.verified.weights.is_settled()
                for displaced in filter(take, self._displaced):
                    write(displaced, io.BytesIO(self._displaced[displaced]))
                for slot in list(self._free):
                    if (prompt := slot.prompt) and take(prompt):
                        with self._file() as file:
                            await self._dump(slot, file)
                            write(prompt, open_passing(file))

    async def until_written(self) -> None:
        await asyncio.wrap_future(self._writer.submit(bool))

    async def _dump(self, slot: _Slot, file: Path) -> int:
        written = await self._post(f"/slots/{slot.number}?action=save", {"filename": file.name})
        return int(written["n_written"])

    async def _post(self, path: str, body: Json) -> Any:
        server = self._server
        return await upstream.post(
            server.socket, path, body, None, server.verified.weights.is_settled
        )

    @contextmanager
    def _file(self) -> Iterator[Path]:
        """Yield a passing file in the engine's folder. A full disk costs only the saved state."""
        file = self._server.socket.with_name(f"{os.urandom(8).hex()}.slot")
        try:
            with suppress(OSError, ApiError):
                yield file
        finally:
            file.unlink(missing_ok=True)
