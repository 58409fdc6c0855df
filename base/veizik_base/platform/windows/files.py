"""Reads, writes, renames and syncs files."""

import msvcrt
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import BinaryIO

import win32file

from veizik_base.platform.windows.calls import os_errors

_SEEKING = threading.Lock()  # Threads share a descriptor's position.
_SET_SPARSE = 0x900C4  # FSCTL_SET_SPARSE
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2)


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    with _SEEKING:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)


def read_into_at(descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
    with _SEEKING, FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return sum(file.readinto(buffer) or 0 for buffer in buffers)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> int:
    with _SEEKING:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, data)


def allow_holes(descriptor: int) -> None:
    """Keep a write far into a file from filling all before it with zeros."""
    with suppress(OSError), os_errors():
        win32file.DeviceIoControl(msvcrt.get_osfhandle(descriptor), _SET_SPARSE, None, None)


def move(source: Path, target: Path) -> None:
    """Rename, but outlast a reader or a virus scanner that has either file open for a moment."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def open_passing(path: Path) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_RDONLY | os.O_TEMPORARY), "rb")


def sync(path: Path) -> None:
    if not path.is_dir():  # NTFS keeps a journal of names.
        with path.open("r+b") as file:
            os.fsync(file)


def forbids_programs(folder: Path) -> bool:
    return False


def create_read_only(path: Path, executable: bool) -> BinaryIO:
    return path.open("xb")  # The read-only attribute would keep it from being synced or deleted.


def read_link(path: Path) -> Path | None:
    with suppress(OSError, UnicodeError):
        return Path(os.fsdecode(path.read_bytes()))
    return None
