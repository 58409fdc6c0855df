"""Keeps the prompt caches of an engine's callers apart. A caller is an account or a key.

Left to itself, the engine starts a prompt from the closest text that anyone has sent, and both the
count of cached tokens and the time show how close that was. So with several callers, each request
names its slot, and a slot is emptied before it passes to another caller. Giving each caller a
different `lora` scale would also part them, but the engine would then answer one caller at a time.
"""

import asyncio
import os
import time
from bisect import bisect
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from veizik.engine.memory.footprint import NGRAM_DRAFT
from veizik.engine.server import Server
from veizik.guard.verify import VerifiedModel
from veizik.serve import upstream
from veizik.serve.errors import ApiError

# As in the engine: a prompt that shares less than this part of itself starts afresh, and a state
# of which less than that part would remain is saved first.
_LEAST_SHARED, _LEAST_KEPT = 0.1, 0.5
# A request that was cancelled while the engine tokenised it still reaches its slot afterwards.
_SETTLE_SECONDS = 1


def engine_arguments(verified: VerifiedModel) -> tuple[str, ...]:
    """Return the options without which the engine would carry text from one slot to another."""
    # With the first two, a request that names its slot never meets the engine's host cache.
    options = "--slot-prompt-similarity 0 --no-cache-idle-slots --slot-save-path ."
    if verified.mode.speculate and not verified.weights.header.mtp:
        # ngram-mod drafts from every slot's text, and a right draft shows in the time.
        options += " --spec-ngram-mod-n-max 0 --spec-type ngram-simple"
        options += f" --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m {NGRAM_DRAFT}"
    return tuple(options.split())


@dataclass(frozen=True)
class _Prompt:
    caller: str
    text: bytes

    def shared_with(self, other: "_Prompt | None") -> int:
        """Return the length of the start that both have, which is 0 between callers."""
        if other is None or other.caller != self.caller:
            return 0
        view = memoryview(self.text)
        return bisect(
            range(len(view)), False, key=lambda n: not other.text.startswith(view[: n + 1])
        )


@dataclass
class _Slot:
    number: int
    prompt: _Prompt | None = None  # None if the slot is new, or a hand-over was interrupted
    settled_at: float = 0


class PromptCaches:
    """Chooses each request's slot, and keeps displaced states in place of the host cache."""

    def __init__(self, server: Server) -> None:
        self._socket, self._limit = server.socket, server.placement.prompt_cache_mib << 20
        slots = server.load_options.slots
        self._free = [_Slot(number) for number in range(slots)]  # the longest unused first
        self._saved: dict[_Prompt, bytes] = {}  # the oldest first
        self._too_long: dict[str, int] = {}  # by caller, a length whose state was over the limit

    @asynccontextmanager
    async def slot_for(self, caller: str, text: bytes) -> AsyncIterator[int]:
        """Yield a slot that holds only the caller's text. Call this within `HeldModel.slot`."""
        prompt = _Prompt(caller, text)
        known = [*(slot.prompt for slot in reversed(self._free)), *self._saved]
        closest = max(known, key=prompt.shared_with)
        if prompt.shared_with(closest) <= _LEAST_SHARED * len(text):
            closest = None
        holding = (slot for slot in self._free if closest and slot.prompt is closest)
        slot = next(holding, self._free[0])
        self._free.remove(slot)
        try:
            await self._prepare(slot, prompt, closest)
            yield slot.number
        except BaseException:
            slot.settled_at = time.monotonic() + _SETTLE_SECONDS
            raise
        finally:
            self._free.append(slot)

    async def _prepare(self, slot: _Slot, prompt: _Prompt, closest: _Prompt | None) -> None:
        old, slot.prompt = slot.prompt, None
        state = self._saved.pop(closest) if closest and closest is not old else None
        foreign = old is None or old.caller != prompt.caller
        if foreign:
            await asyncio.sleep(max(0, slot.settled_at - time.monotonic()))
        if old and (state or prompt.shared_with(old) < _LEAST_KEPT * len(old.text)):
            await self._save(slot, old)
        if foreign:
            await self._ask(slot, "erase")
        if state:
            with self._file() as file:
                await asyncio.to_thread(file.write_bytes, state)
                await self._ask(slot, "restore", file.name)
        slot.prompt = prompt

    async def _save(self, slot: _Slot, prompt: _Prompt) -> None:
        if len(prompt.text) >= self._too_long.get(prompt.caller, self._limit):
            return
        with self._file() as file:
            if (await self._ask(slot, "save", file.name))["n_written"] > self._limit:
                self._too_long[prompt.caller] = len(prompt.text)
                return
            self._saved[prompt] = await asyncio.to_thread(file.read_bytes)
        while sum(len(each.text) + len(state) for each, state in self._saved.items()) > self._limit:
            del self._saved[next(iter(self._saved))]

    async def _ask(self, slot: _Slot, action: str, name: str = "") -> dict[str, int]:
        path = f"/slots/{slot.number}?action={action}"
        return dict(await upstream.post(self._socket, path, {"filename": name}))

    @contextmanager
    def _file(self) -> Iterator[Path]:
        """Yield a passing file in the engine's folder. A full disk costs only the saved state."""
        file = self._socket.with_name(f"{os.urandom(8).hex()}.slot")
        try:
            with suppress(OSError, ApiError):
                yield file
        finally:
            file.unlink(missing_ok=True)
