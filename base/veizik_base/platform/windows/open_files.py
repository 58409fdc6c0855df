"""Holds files open, so that nobody can write to them, rename them or delete them."""

import msvcrt
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import win32file

from veizik_base.platform.windows.calls import os_errors

_MAX_FOLDER_CHARACTERS = 230  # With a file's name, that is within the engine's 260.


def open_in_use(path: Path) -> int:
    return msvcrt.open_osfhandle(_open(path).Detach(), os.O_RDONLY | os.O_NOINHERIT)


def hold_against_writing(folder: Path) -> list[object]:
    """Raises PermissionError if a program has one of the files open for writing."""
    held = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                held.append(_open(Path(parent, name)))
    return held


def allow_many_open_files() -> None:
    pass


def path_of(descriptor: int) -> Path:
    r"""Return a path with no link in it. It starts with \\?\, which allows any length."""
    with os_errors():
        return Path(win32file.GetFinalPathNameByHandle(msvcrt.get_osfhandle(descriptor), 0))


def name_of(descriptor: int) -> Path:
    return Path()  # It can't change, so it need not be looked up for every token.


def engine_can_open(folder: Path) -> bool:
    """The engine reads a folder's name in the system's code page, though it is given UTF-8."""
    return str(folder).isascii() and len(str(folder)) <= _MAX_FOLDER_CHARACTERS


def link_all(folder: Path, targets: Mapping[str, Path]) -> Path:
    """Return the first file itself, unless the others are not beside it under their names.

    Links made them so, and so this account can make links.
    """
    first_name, first = next(iter(targets.items()))
    beside = all(first.parent / name == target for name, target in targets.items())
    if beside or len(targets) == 1:
        return first
    folder.mkdir(parents=True, exist_ok=True)
    for name, target in targets.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(target)
    return folder / first_name


def _open(path: Path) -> Any:
    reading = (win32file.GENERIC_READ, win32file.FILE_SHARE_READ)
    with os_errors(path):
        return win32file.CreateFile(str(path), *reading, None, win32file.OPEN_EXISTING, 0, None)
