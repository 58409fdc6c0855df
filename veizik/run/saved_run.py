"""Stores a run's settings, its tokens so far, and the engine's state after them.

The engine's save is not atomic and its restore checks nothing. So each state goes in a new file,
which takes effect only when checkpoint.json is replaced, atomically, with that file's digest in it.
"""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from msgspec.structs import replace

from veizik.run.folders import writing
from veizik.run.settings import RunSettings
from veizik_base.errors import InputError, MachineError, explaining
from veizik_base.files import read_record, sync, write_record
from veizik_base.schema import Digest, Natural, Schema, canonical_json
from veizik_manifests.digests import blake3_file

FOLDER = "checkpoint"
_NAME = "checkpoint.json"
_FORMAT = 1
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
    repack: bool = True  # The first release repacked wherever the mode and the memory allowed it.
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
        try:
            record = read_record(run / FOLDER / _NAME, _FORMAT, InputError, _START_AGAIN)
        except MachineError as cause:  # Here it is the user's input that can't be read.
            raise InputError(cause.message, cause.hint) from cause
        if record is None:
            return None
        values = record.child("run")
        if record.digest("sha256") != _digest(values.raw):
            record.fail("its contents don't match their digest")
        saved = cls.read(values)
        state = saved.state_path(run)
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
        values = self.to_json()
        write_record(run / FOLDER / _NAME, _FORMAT, {"sha256": _digest(values), "run": values})
        _clear_states(run, keep=self.state_name if self.state_blake3 else "")


def make_folder(run: Path) -> Path:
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
