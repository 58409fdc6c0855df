"""Chooses and locks a run's output folder, and the folder of the run that it continues."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from veizik.site import default_output, path_from_environment
from veizik_base.errors import MachineError, UsageError, explaining, reading
from veizik_base.files import user_path
from veizik_base.platform.accounts import make_folder
from veizik_base.platform.layouts import HERE
from veizik_base.platform.locks import mark_in_use

TEXT_NAME, RECORD_NAME = "gen.txt", "run.json"
_CHOOSE_ANOTHER = "Choose another folder with --out."


@dataclass(frozen=True)
class Folders:
    output: Path | None  # None for a new folder under the default
    resume: Path | None = None
    must_resume: bool = False

    @classmethod
    def choose(
        cls, out: Path | None, name: str | None, resume: bool, resume_from: str | None
    ) -> Folders:
        """Work out the folders from --out, --name, --resume and --resume-from."""
        if name is not None and not _is_name(name):
            raise UsageError(
                f"--name {name!r} is not a plain folder name that {HERE.system} allows.",
                "Choose another name, or put a path in --out.",
            )
        if resume and resume_from is not None:
            raise UsageError("--resume and --resume-from can't be combined.", "Give one of them.")
        base = user_path(out) if out else default_base()
        output = base / name if name else base if out else None
        if name and output and output.is_dir() and name not in os.listdir(base):  # noqa: PTH208
            raise UsageError(
                f"On this disk, --name {name!r} is the same as an earlier run's name.",
                "Spell it the same way, or choose another name.",
            )
        if resume and output is None:
            raise UsageError("--resume needs --out or --name.", "Give the ones that the run had.")
        if resume_from is None:
            return cls(output, output if resume else None)
        earlier = user_path(resume_from)
        if _is_name(resume_from):
            if (base / resume_from).is_dir():
                return cls(output if name else base / resume_from, base / resume_from, True)
            if (default_base() / resume_from).is_dir():
                earlier = default_base() / resume_from
        return cls(output or earlier, earlier, True)


def _is_name(word: str) -> bool:
    return (
        word not in ("", ".", "..")
        and HERE.file_name(word) == word
        and len(os.fsencode(word)) <= 200
    )


def default_base() -> Path:
    return path_from_environment("VEIZIK_OUT") or default_output()


def new_folder(model: str) -> Path:
    """Return a path for a run that was given neither --out nor --name."""
    model = model.replace(":", "-")  # Some file systems have no colons.
    return default_base() / f"{time.strftime('%Y%m%d-%H%M%S')}-{model}-{os.urandom(2).hex()}"


@contextmanager
def claim(folder: Path) -> Iterator[Path]:
    """Create and lock the output folder. If it is new and stays empty, remove it afterwards."""
    try:
        existed = folder.is_dir()
        make_folder(folder)
        descriptor = mark_in_use(folder)
    except BlockingIOError as cause:
        raise MachineError(
            f"Another run is using {folder}.", "Wait for it, or give this one a --name."
        ) from cause
    except OSError as cause:
        raise MachineError(
            f"Could not make the folder {folder}: {cause.strerror}.", _CHOOSE_ANOTHER
        ) from cause
    try:
        _require_writable(folder)
        yield folder
    finally:
        if not existed:
            remove_if_empty(folder)
        os.close(descriptor)


@contextmanager
def keep_unchanged(folder: Path) -> Iterator[None]:
    """Keep runs from writing to a folder during the block. Others may still copy from it."""
    with reading(folder):
        try:
            descriptor = mark_in_use(folder, shared=True, wait=False)
        except BlockingIOError as cause:
            raise MachineError(
                f"Another run is writing to {folder}.", "Wait for it to end, or stop it."
            ) from cause
    try:
        yield
    finally:
        os.close(descriptor)


def writing(path: Path) -> AbstractContextManager[None]:
    """Turn an OSError from writing a run's output into a MachineError that names `path`."""
    return explaining(
        f"write {path}",
        "Free some space there, or choose another folder with --out. "
        "--resume continues from the last checkpoint, if the run has one.",
    )


@contextmanager
def text_file(path: Path) -> Iterator[Callable[[str], None]]:
    """Empty a file, and yield a function that adds text to it at once."""
    with writing(path):
        file = path.open("wb")

    def append(text: str) -> None:
        with writing(path):
            file.write(text.encode())
            file.flush()

    try:
        yield append
    finally:
        with writing(path):
            file.close()


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _require_writable(folder: Path) -> None:
    """Raise MachineError now, before the model is loaded or any earlier output is cleared."""
    for path in (folder, folder / TEXT_NAME):
        if path.exists() and not os.access(path, os.W_OK):
            raise MachineError(f"{path} is read-only.", _CHOOSE_ANOTHER)
    for path in (folder / TEXT_NAME, folder / RECORD_NAME):
        if path.is_dir():
            raise MachineError(f"{path} is a folder, not a file.", _CHOOSE_ANOTHER)
