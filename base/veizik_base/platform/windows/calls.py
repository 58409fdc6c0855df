"""Turns pywin32's errors into Python's own, and reads the registry."""

import winreg
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pywintypes

SHARING_VIOLATION = 32


@contextmanager
def os_errors(path: object = None) -> Iterator[None]:
    try:
        yield
    except pywintypes.error as cause:
        name = None if path is None else str(path)
        raise OSError(0, cause.strerror.rstrip("."), name, cause.winerror) from cause


def machine_setting(key: str, name: str) -> str:
    """Return a value that only an administrator can set, or "" if it is absent."""
    with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as opened:
        return str(winreg.QueryValueEx(opened, name)[0])
    return ""
