"""Keeps the engine's state on disk, so that a prompt is not read again after the engine has ended.

A file holds a digest, a line of the prompt's text, and the state. The text only guides the choice
of a file: the engine compares the tokens itself. The digest also covers the caller and all that
the state depends on, so a file that is damaged or misplaced is never restored.
"""

import logging
import os
import time
from bisect import bisect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from veizik.engine.progress import Progress
from veizik.engine.protocol import Json, encode
from veizik.engine.server import Server
from veizik.site import Site
from veizik_base.disk import free_space
from veizik_base.platform.accounts import make_folder
from veizik_base.platform.layouts import HERE

_LOG = logging.getLogger(__name__)
_FORMAT = 1
_DIGEST_BYTES, _CHUNK_BYTES = 32, 1 << 20
_MAX_BYTES, _MAX_SECONDS = 8_000_000_000, 7 * 24 * 3600
_MAX_FILES = 16  # for one caller of one model, since a search reads the text of each
_FEWEST_TOKENS, _FEWEST_NEW_TOKENS = 256, 64  # Fewer are not worth a file.
_RESTORE_COST = 128  # as the bytes of a prompt that could be read instead


def shared_start(text: bytes, other: bytes) -> int:
    view = memoryview(text)
    return bisect(range(len(view)), False, key=lambda n: not other.startswith(view[: n + 1]))


def usefulness(held: bytes, text: bytes) -> float:
    """Estimate how many bytes of `text` the state that `held` left would spare reading.

    Linear layers can only go back to a snapshot, and early snapshots are dropped as a conversation
    goes on. So of two states with the same opening, the shorter is better.
    """
    shared = shared_start(text, held)
    return shared - min((len(held) - shared) / 8, 4 * _RESTORE_COST, shared / 2)


def worth_searching(text: bytes, in_memory: float) -> bool:
    """Return whether enough of `text` is left to read, when memory spares `in_memory` bytes."""
    return len(text) - in_memory > 4 * _RESTORE_COST


@dataclass
class Unsaved:
    """Counts the tokens of a state that no file holds."""

    tokens: int = 0
    total: int = 0

    def add(self, answer: Progress) -> None:
        if answer.prompt_tokens:
            new = answer.read_tokens + answer.written_tokens
            self.tokens = min(self.tokens, answer.reused_tokens) + new
            self.total = answer.reused_tokens + new

    def worth_saving(self, *, soon: bool = False) -> bool:
        """`soon` asks for a quarter to be new, so that a long conversation is written few times."""
        fewest = max(_FEWEST_NEW_TOKENS, self.total // 4 * soon)
        return self.total >= _FEWEST_TOKENS and self.tokens >= fewest


def restore_requests(server: Server, slot: int, file: Path) -> Iterator[tuple[str, Json]]:
    """Yield the requests that put the state in `file`, in the engine's folder, into a slot."""
    if server.verified.weights.adapter:
        # The engine would drop the state of a slot that has not yet answered with the adapter.
        yield "/completion", {"prompt": [0], "n_predict": 1, "n_probs": 0, "id_slot": slot}
    yield f"/slots/{slot}?action=restore", {"filename": file.name}


class SavedPrompts:
    """The files for one running engine. No failure of the disk is raised from here."""

    def __init__(self, server: Server) -> None:
        verified, load = server.verified, server.load_options
        self._site, mode, weights = verified.site, verified.mode, verified.weights
        # Only this makes the folder, so nothing is saved once `veizik remove` has deleted it.
        self._folder = self._site.saved_prompts / HERE.file_name(verified.model.key)
        with suppress(OSError):
            make_folder(self._folder.parent, 0o700)
            self._folder.mkdir(0o700, exist_ok=True)
        files = [file.pin.sha256 for file in weights.files]
        # Such a model encodes positions in one of two ways, by the size of its context.
        scaled = any("rope_factors_long" in name for name in weights.header.tensors)
        positions = (load.context, load.slots) if scaled else None
        cache = (mode.kv_type, mode.speculate, positions)
        self._identity = encode([_FORMAT, verified.engine.sha256, files, cache])

    def closest(self, caller: str, text: bytes, to_beat: float) -> Path | None:
        """Return the most useful file, if that is clearly better than `to_beat`."""
        found = max(self._texts(caller), key=lambda it: usefulness(it[1], text), default=None)
        return found[0] if found and usefulness(found[1], text) > to_beat + _RESTORE_COST else None

    def copy_out(self, caller: str, path: Path, target: Path) -> bool:
        """Write a file's state to `target`, and return whether it is as it was saved."""
        with suppress(OSError):
            with path.open("rb") as file, target.open("wb") as state:
                expected, digest = file.read(_DIGEST_BYTES), self._digest(caller)
                digest.update(file.readline())
                _copy(file, state, digest)
            if digest.digest() == expected:
                os.utime(path)
                return True
            _LOG.debug("%s is damaged, so the prompt is read again.", path)
            path.unlink()
        return False

    def save(self, caller: str, text: bytes, state: BinaryIO) -> None:
        """Store a state that the engine wrote, and close it."""
        path = self._folder / f"{self._prefix(caller)}{os.urandom(8).hex()}.state"
        partial = path.with_suffix(".partial")
        with suppress(OSError), state:
            size = state.seek(0, os.SEEK_END)
            if not self._folder.is_dir() or not trim(self._site, size):
                return
            try:
                partial.touch(0o600)
                with partial.open("wb") as file:
                    digest = self._digest(caller).update(text + b"\n")
                    file.write(bytes(_DIGEST_BYTES) + text + b"\n")
                    state.seek(0)
                    _copy(state, file, digest)
                    file.seek(0)
                    file.write(digest.digest())
                outdated = self._outdated_by(caller, text)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            for each in outdated:
                each.unlink(missing_ok=True)

    def _outdated_by(self, caller: str, text: bytes) -> list[Path]:
        """Return a conversation's earlier files but for the first, and any that are too many."""
        found = list(self._texts(caller))
        # A conversation's text differs from its next turn's in its closing brackets.
        earlier = sorted((len(it), path) for path, it in found if text.startswith(it[:-4]))
        covered = [path for _, path in earlier[bool(earlier) and earlier[0][0] < len(text) :]]
        return covered + [path for path, _ in found if path not in covered][_MAX_FILES - 1 :]

    def _texts(self, caller: str) -> Iterator[tuple[Path, bytes]]:
        for path, status in _newest_first(self._folder, f"{self._prefix(caller)}*.state"):
            if not _expired(status):
                with suppress(OSError), path.open("rb") as file:
                    file.seek(_DIGEST_BYTES)
                    yield path, file.readline()[:-1]

    def _digest(self, caller: str) -> blake3:
        return blake3(self._identity + encode(caller))

    def _prefix(self, caller: str) -> str:
        return f"{self._digest(caller).hexdigest(8)}-"


def trim(site: Site, needed: int = 0) -> bool:
    """Delete old files, and the least recently used. Return whether `needed` bytes then fit."""
    with suppress(OSError):
        files, free = _newest_first(site.saved_prompts, "*/*"), free_space(site.saved_prompts)
        used = sum(status.st_size for _, status in files)
        room = _MAX_BYTES if free is None else min(_MAX_BYTES, (free + used) // 4)
        fits = needed <= room
        room -= needed * fits
        for path, status in files:
            if _expired(status) or (room := room - status.st_size) < 0:
                path.unlink(missing_ok=True)
        return fits
    return False


def _newest_first(folder: Path, pattern: str) -> list[tuple[Path, os.stat_result]]:
    files = []
    with suppress(OSError):
        for path in folder.glob(pattern):
            with suppress(OSError):  # Another process may have deleted it.
                files.append((path, path.stat()))
    return sorted(files, key=lambda file: -file[1].st_mtime)


def _expired(status: os.stat_result) -> bool:
    return abs(time.time() - status.st_mtime) > _MAX_SECONDS  # The clock may have been wrong.


def _copy(source: BinaryIO, target: BinaryIO, digest: blake3) -> None:
    while chunk := source.read(_CHUNK_BYTES):
        digest.update(chunk)
        target.write(chunk)
