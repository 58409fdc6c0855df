"""Replaces files atomically, reads and writes at an offset, and asks what a disk allows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from veizik_base.platform.accounts import make_folder

# Several threads may use these on one descriptor at once.
read_at, read_into_at, write_at = os.pread, os.preadv, os.pwrite


@contextmanager
def replacing(path: Path, mode: int = 0o644) -> Iterator[Path]:
    """Yield an empty file beside `path`, which becomes `path` once the block has filled it."""
    make_folder(path.parent)
    partial = path.parent / f".{path.name[:50]}.{os.urandom(4).hex()}.partial"
    os.close(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
    try:
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def link_atomically(path: Path, target: Path) -> None:
    """Make `path` a symbolic link to `target`, replacing in one step whatever is there."""
    make_folder(path.parent)
    partial = path.parent / f".{path.name[:50]}.{os.urandom(4).hex()}.partial"
    try:
        partial.symlink_to(target)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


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
