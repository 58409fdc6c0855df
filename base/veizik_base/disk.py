"""Checks free space, explains a disk's failures, and removes files."""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from veizik_base.errors import MachineError, explaining
from veizik_base.platform.files import allow_holes
from veizik_base.platform.locks import locked, mark_in_use
from veizik_base.report import Reporter, format_size

_FREE_SPACE = "Free some space there and try again."


class FullError(MachineError):
    """The disk has too little room for the job."""


def free_space(folder: Path) -> int | None:
    """Return the bytes free in `folder`, or None on a mount that reports no size at all."""
    usage = shutil.disk_usage(folder)
    return usage.free if usage.free or usage.total else None


def require_space(folder: Path, needed: int) -> None:
    """Raise FullError if fewer than `needed` bytes are known to be free in `folder`."""
    free = free_space(folder)
    if free is not None and free < needed:
        message = f"{_needs(folder, needed)}, and only {format_size(free)} is free."
        raise FullError(message, _FREE_SPACE)


def _needs(folder: Path, needed: int) -> str:
    return f"This needs {format_size(needed)} in {folder}"


@contextmanager
def needing(folder: Path, needed: int) -> Iterator[None]:
    """Explain a disk that fills during the block, which a check beforehand can't rule out."""
    try:
        yield
    except OSError as cause:
        if cause.errno in (errno.ENOSPC, errno.EDQUOT):
            raise FullError(
                f"{_needs(folder, needed)}, and the disk filled up.", _FREE_SPACE
            ) from cause
        raise


def size_of(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def write_sparse(path: Path, start: bytes | bytearray, size: int) -> None:
    """Write the start of a file of `size` bytes. The rest is a hole, which takes no space."""
    with explaining(f"write {path}"):
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            allow_holes(file.fileno())
            if file.write(start[:size]) < size:
                file.seek(min(size, 1 << 41) - 1)  # Most file systems allow little more.
                file.write(b"\0")


def has_digest(path: Path, sha256: str) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == sha256
    return False


@contextmanager
def changing(folder: Path, reporter: Reporter) -> Iterator[None]:
    """Lock `folder` for the block, and turn any OSError in it into a MachineError."""
    try:
        with locked(folder, reporter, mode=0o777):
            yield
    except BrokenPipeError:
        raise
    except OSError as cause:
        raise MachineError(
            f"Could not change {cause.filename or folder}: {cause.strerror}.",
            "Check its owner, its permissions and the free space, then try again.",
        ) from cause


def entries(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def remove(path: Path) -> None:
    """Remove a file or a tree, whatever its permissions, following no link."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    with suppress(PermissionError):
        path.chmod(0o700)
    for entry in entries(path):
        remove(entry)
    path.rmdir()


def remove_matching(folder: Path, patterns: Iterable[str]) -> None:
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        remove(path)


def remove_unless_in_use(path: Path) -> None:
    """Remove a file or a tree. Raise BlockingIOError if a process has marked it as in use."""
    with ExitStack() as marks:
        if path.is_dir() and not path.is_symlink():
            with suppress(PermissionError):
                marks.callback(os.close, mark_in_use(path))
        remove(path)
