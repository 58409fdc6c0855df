"""Ties processes together, and reads in /proc what they are doing."""

import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from veizik_base.platform.linux.standby import parent_id

CAN_DELETE_IN_USE = True
# With these options of Popen, a process has no terminal, and Ctrl-C does not reach it.
APART: dict[str, Any] = {"start_new_session": True}
_PR_SET_PDEATHSIG = 1


def python_program() -> str:
    return sys.executable


def has_display() -> bool:
    return bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def become(command: Sequence[str]) -> NoReturn:
    """Run another program in place of this one."""
    os.execv(command[0], list(command))


def has_parent(parent: int) -> bool:
    return os.getppid() == parent


def terminate_self() -> None:
    os.kill(os.getpid(), signal.SIGTERM)


def die_with_parent(death: signal.Signals) -> Callable[[], None]:
    """Return a `preexec_fn` that has Linux send `death` when the starting thread ends."""
    import ctypes  # Only here, since a question to a running server starts no child.

    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, int(death))
        if os.getppid() != parent:  # The parent died before the request took effect.
            os._exit(1)

    return in_child


def parent_lacks(file: os.stat_result) -> bool:
    """Return True if the parent process is known not to have this file or pipe open."""
    try:
        opened = Path(f"/proc/{parent_id()}/fd").iterdir()
        return not any(os.path.samestat(file, descriptor.stat()) for descriptor in opened)
    except OSError:
        return False


def is_suspended(pid: int) -> bool:
    """Return whether a process has been stopped by a signal, as Ctrl-Z does."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"T"
    except OSError:
        return False


def users_of(paths: Sequence[Path]) -> list[str]:
    """Return the ids of the processes that have any of these files open, mapped or locked."""
    names = {os.fsencode(os.path.realpath(path)) for path in paths}
    users = {each.name for each in Path("/proc").glob("[0-9]*") if _uses(each, names)}
    return sorted(users | _lockers(paths), key=int)


def _uses(process: Path, names: set[bytes]) -> bool:
    with suppress(OSError):  # It has ended, or is another account's.
        mapped = (process / "maps").read_bytes()
        if any(b" %b\n" % name in mapped for name in names):
            return True
        for descriptor in (process / "fd").iterdir():
            with suppress(OSError):
                if bytes(descriptor.readlink()) in names:
                    return True
    return False


def _lockers(paths: Sequence[Path]) -> set[str]:
    """Return the processes that hold a flock on any of the files, other accounts' included."""
    files = set()
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            device = status.st_dev
            files.add(f"{os.major(device):02x}:{os.minor(device):02x}:{status.st_ino}")
    with suppress(OSError):
        held = re.findall(r": FLOCK +\S+ +\S+ +(\d+) (\S+)", Path("/proc/locks").read_text())
        return {pid for pid, file in held if file in files}
    return set()
