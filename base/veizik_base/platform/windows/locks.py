"""Marks a folder as in use. A folder can't be locked, so each has a byte in one file of locks."""

import errno
import hashlib
import msvcrt
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pywintypes
import win32con
import win32file

from veizik_base.platform.windows.accounts import is_anothers


def mark_in_use(folder: Path, *, shared: bool = False, wait: bool = True) -> int:
    status = folder.stat()
    identity = (
        status.st_dev,
        status.st_ino or str(folder.absolute()).lower(),
    )  # A share may say 0.
    digest = hashlib.sha256(ascii(identity).encode()).digest()
    byte = pywintypes.OVERLAPPED()
    byte.Offset, byte.OffsetHigh = int.from_bytes(digest[:3]), int.from_bytes(digest[3:6])
    kind = win32con.LOCKFILE_FAIL_IMMEDIATELY | win32con.LOCKFILE_EXCLUSIVE_LOCK * (not shared)
    descriptor = os.open(Path(os.environ["LOCALAPPDATA"], "veizik.lock"), os.O_RDWR | os.O_CREAT)
    while True:
        try:
            win32file.LockFileEx(msvcrt.get_osfhandle(descriptor), kind, 1, 0, byte)
        except pywintypes.error as cause:
            if not (shared and wait):
                os.close(descriptor)
                raise BlockingIOError(errno.EAGAIN, "It is in use", str(folder)) from cause
            time.sleep(0.05)
        else:
            return descriptor


@contextmanager
def claiming_abandoned(folder: Path) -> Iterator[None]:
    if is_anothers(folder):
        raise PermissionError(errno.EACCES, "It is another account's", str(folder))
    descriptor = mark_in_use(folder)
    try:
        yield
    finally:
        os.close(descriptor)
