"""Holds files open, and gives them paths that no rename or deletion can redirect."""

import fcntl
import os
import resource
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


def open_in_use(path: Path) -> int:
    """Open a file for reading, and mark it as in use if its disk and its other users allow."""
    descriptor = os.open(path, os.O_RDONLY)
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return descriptor


def allow_many_open_files() -> None:
    """Raise this process's limit, which is often only 1,024, as far as the system lets it."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def path_of(descriptor: int) -> Path:
    """Return a path to the open file, for this process and a child that inherits the descriptor."""
    return Path(f"/proc/self/fd/{descriptor}")


def name_of(descriptor: int) -> Path:
    """Return the name that an open file has now."""
    return path_of(descriptor).readlink()


def hold_against_writing(folder: Path) -> list[object]:
    """Return what keeps the files below `folder` from changing while it lives. Linux has none."""
    return []


def engine_can_open(folder: Path) -> bool:
    """Return whether llama-server can take this folder as a flag's value."""
    return True


def link_all(folder: Path, targets: Mapping[str, Path]) -> Path:
    """Make a link in `folder` under each name, and return the first link."""
    for name, target in targets.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(target)
    return folder / next(iter(targets))
