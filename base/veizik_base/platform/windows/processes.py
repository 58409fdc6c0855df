"""Ties processes together, and asks what they are doing."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import ntsecuritycon
import win32file

from veizik_base.platform.windows.calls import SHARING_VIOLATION, os_errors

CAN_DELETE_IN_USE = False
APART: dict[str, Any] = {"creationflags": subprocess.CREATE_NO_WINDOW}


def python_program() -> str:
    """Return the interpreter itself. A virtual environment's python.exe only starts that."""
    return str(vars(sys)["_base_executable"])


def has_display() -> bool:
    return "SSH_CONNECTION" not in os.environ


def become(command: Sequence[str]) -> NoReturn:
    """Run it and wait, since os.execv would give the shell its prompt back too early."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The other program gets Ctrl-C too.
    sys.exit(subprocess.call(command))


def has_parent(parent: int) -> bool:
    return True  # Nothing inherits the parent's end of a pipe, so its closing tells.


def terminate_self() -> None:
    signal.raise_signal(signal.SIGTERM)  # os.kill would run no handler.


def parent_lacks(file: os.stat_result) -> bool:
    return False


def is_suspended(pid: int) -> bool:
    return False  # There is no Ctrl-Z.


def users_of(paths: Sequence[Path]) -> list[str]:
    """Windows tells only that a file is in use, and not by which process."""
    sharing = win32file.FILE_SHARE_READ | win32file.FILE_SHARE_WRITE | win32file.FILE_SHARE_DELETE
    for path in paths:
        try:
            with os_errors():
                how = (ntsecuritycon.DELETE, sharing, None, win32file.OPEN_EXISTING, 0, None)
                win32file.CreateFile(str(path), *how).Close()
        except OSError as cause:
            if cause.winerror == SHARING_VIOLATION:
                return ["unknown"]
    return []
