"""Where a run's output goes, and which earlier run it continues."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from veizik.home import path_from_environment
from veizik_manifests.errors import MachineError, UsageError


@dataclass(frozen=True)
class Folders:
    output: Path | None  # None for a new folder under the default
    resume: Path | None = None
    must_resume: bool = False

    @classmethod
    def choose(
        cls, out: Path | None, name: str | None, resume: bool, resume_from: str | None
    ) -> Folders:
        if name is not None and (
            name in ("", ".", "..") or "/" in name or len(name.encode()) > 200
        ):
            raise UsageError(
                f"--name {name!r} is not a plain folder name.", "Put the path in --out."
            )
        if resume and resume_from is not None:
            raise UsageError("--resume and --resume-from can't be combined.", "Give one of them.")
        base = out.expanduser().absolute() if out else default_base()
        output = base / name if name else base if out else None
        if resume and output is None:
            raise UsageError("--resume needs --out or --name.", "Give the ones that the run had.")
        if resume_from is None:
            return cls(output, output if resume else None)
        if "/" not in resume_from and (base / resume_from).is_dir():
            return cls(output if name else base / resume_from, base / resume_from, True)
        earlier = Path(resume_from).expanduser().absolute()
        return cls(output or earlier, earlier, True)


def default_base() -> Path:
    return path_from_environment("VEIZIK_OUT") or Path.home() / "veizik-out"


@contextmanager
def claim(output: Path | None, model: str) -> Iterator[Path]:
    """Make the folder and keep other runs out. A refused run leaves no empty folder behind."""
    folder = (
        output or default_base() / f"{time.strftime('%Y%m%d-%H%M%S')}-{model}-{os.urandom(2).hex()}"
    )
    existed = folder.is_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as cause:
        raise MachineError(
            f"Could not make the folder {folder}: {cause.strerror}.", "Choose another with --out."
        ) from cause
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as cause:
            raise MachineError(
                f"Another run is writing to {folder}.", "Wait for it, or give this one a --name."
            ) from cause
        except OSError:
            pass  # A network disk may have no locks.
        yield folder
    finally:
        os.close(descriptor)
        if not existed and not any(folder.iterdir()):
            folder.rmdir()
