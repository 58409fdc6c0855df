"""Reads, writes, renames and syncs files."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

# Several threads may use these on one descriptor at once.
read_at, read_into_at, write_at = os.pread, os.preadv, os.pwrite
move = os.replace


def allow_holes(descriptor: int) -> None:
    """Let unwritten parts of a file take no space, which on Linux they never do."""


def open_passing(path: Path) -> BinaryIO:
    """Open a file for reading that may be deleted meanwhile."""
    return path.open("rb")


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def forbids_programs(folder: Path) -> bool:
    """Return whether `folder` is on a file system that is mounted noexec."""
    return bool(os.statvfs(folder).f_flag & os.ST_NOEXEC)


def create_read_only(path: Path, executable: bool) -> BinaryIO:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    return os.fdopen(os.open(path, flags, 0o555 if executable else 0o444), "wb")


def read_link(path: Path) -> Path | None:
    with suppress(OSError):
        return path.readlink()
    return None
