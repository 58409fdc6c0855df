"""Stores a run's settings, its tokens so far, and the engine's state after them.

The engine's save is not atomic and its restore checks nothing. So each state goes in a new file,
which takes effect only when checkpoint.json is replaced, atomically, with that file's digest in it.
"""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path

from msgspec.structs import replace

from veizik.run.folders import writing
from veizik.run.settings import RunSettings
from veizik_base.errors import InputError, MachineError, explaining
from veizik_base.platform.files import sync
from veizik_base.records import RecordFormat
from veizik_base.schema import Digest, Natural, Schema, canonical_json
from veizik_manifests.digests import blake3_file

FOLDER = "checkpoint"
_NAME = "checkpoint.json"
# The folder may be the user's own, so only files with these names are deleted from it.
_LEFTOVER = re.compile(rf"state-[0-9]+\.bin|\.{re.escape(_NAME)}\.\w+\.partial")
_START_AGAIN = "Leave out --resume or --resume-from to start again."


class SavedRun(Schema, frozen=True, kw_only=True):
    model: str
    mode: str
    weights_sha256: Digest
    engine_sha256: Digest
    settings: RunSettings
    threads: Natural  # This and the next two affect the engine's rounding, and so the text.
    micro_batch: Natural
    repack: bool = True  # A run with no `repack` was repacked wherever that was possible.
    tokens: tuple[int, ...] = ()
    finish: str = ""  # why it ended, once it has
    state_blake3: str = ""

    @property
    def state_name(self) -> str:
        return f"state-{len(self.tokens)}.bin"

    def state_path(self, run: Path) -> Path:
        return run / FOLDER / self.state_name

    @classmethod
    def load(cls, run: Path) -> SavedRun | None:
        """Return the run saved in this folder, if any. Raise InputError if it is damaged."""
        path = run / FOLDER / _NAME
        try:
            record = _FORMAT.read(path)
        except MachineError as cause:  # The folder is the user's input.
            raise InputError(cause.message, cause.hint) from cause
        if record is None:
            return None
        # The digest covers the JSON as it is stored, which may lack a key that has a default.
        if record.sha256 != _digest(json.loads(path.read_bytes())["run"]):
            raise InputError(
                f"{path} is damaged: its contents don't match their digest.", _START_AGAIN
            )
        saved, state = record.run, record.run.state_path(run)
        if saved.state_blake3 and not (
            state.is_file() and blake3_file(state) == saved.state_blake3
        ):
            raise InputError(
                f"The checkpoint is damaged: {state} is changed or gone.", _START_AGAIN
            )
        return saved

    def with_state(self, run: Path) -> SavedRun:
        """Flush the state file that the engine has just written, and record its digest."""
        state = self.state_path(run)
        with writing(state):
            sync(state)
        return replace(self, state_blake3=blake3_file(state))

    def save(self, run: Path) -> None:
        _FORMAT.write(run / FOLDER / _NAME, _Record(_digest(self.to_json()), self))
        _clear_states(run, keep=self.state_name if self.state_blake3 else "")


class _Record(Schema, frozen=True):
    sha256: Digest
    run: SavedRun


_FORMAT = RecordFormat(_Record, error=InputError, hint=_START_AGAIN)


def make_slot_folder(run: Path) -> Path:
    with explaining(f"make the folder {run / FOLDER}", "Choose another folder with --out."):
        (run / FOLDER).mkdir(exist_ok=True)
    return run / FOLDER


def discard(run: Path) -> None:
    if (run / FOLDER).is_dir():
        (run / FOLDER / _NAME).unlink(missing_ok=True)
        _clear_states(run, keep="")


def _clear_states(run: Path, keep: str) -> None:
    for file in (run / FOLDER).iterdir():
        if file.name != keep and _LEFTOVER.fullmatch(file.name):
            file.unlink()


def _digest(values: object) -> str:
    return hashlib.sha256(canonical_json(values)).hexdigest()
