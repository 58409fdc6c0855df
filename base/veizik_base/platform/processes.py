"""Starts child processes of several kinds, and asks what other processes are doing."""

import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from veizik_base.platform.standby import parent_id

_PR_SET_PDEATHSIG = 1
_CHECK_SECONDS = 0.5
_CLEAN_UP_SECONDS = 15


def python_command(function: Callable[..., int | None], *arguments: object) -> list[str]:
    """Return a command that calls `function` with `arguments` as text, and exits with its result.

    The child imports from the same folders as this process, whatever its environment says.
    """
    program = (
        f"import sys; sys.path[:] = {_import_folders()!a}; "
        f"from {function.__module__} import {function.__name__} as f; sys.exit(f(*sys.argv[1:]))"
    )
    return [sys.executable, "-I", "-c", program, *map(str, arguments)]


def python_environment(engine_libraries: Path) -> dict[str, str]:
    """Return the variables that a Python child needs to start, if it is to load an engine.

    Some builds of Python find their own libraries only through LD_LIBRARY_PATH. The engine's
    folder goes first, so that none of its libraries is replaced by one from there.
    """
    folders = _folders_in("LD_LIBRARY_PATH")
    if not folders:
        return {}
    return {"LD_LIBRARY_PATH": os.pathsep.join([str(engine_libraries.absolute()), *folders])}


def _import_folders() -> list[str]:
    """Return `sys.path`, reordered so that a calling program's own modules hide no library."""
    folders = [str(Path(entry).absolute()) for entry in sys.path if entry]
    standard, chosen = str(Path(os.__file__).parent), _folders_in("PYTHONPATH")
    ahead = takewhile(lambda folder: folder != standard, folders)
    programs = [folder for folder in ahead if folder not in chosen]
    return [standard, *(folder for folder in folders if folder not in programs), *programs]


def _folders_in(variable: str) -> list[str]:
    entries = os.environ.get(variable, "").split(os.pathsep)
    return [os.path.abspath(entry) for entry in entries if entry]  # noqa: PTH100 (as Python does)


def die_with_parent(death: signal.Signals) -> Callable[[], None]:
    """Return a `preexec_fn` that has Linux send `death` when the starting thread ends."""
    import ctypes  # Only here, since a question to a running server starts no child.

    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, int(death))
        if os.getppid() != parent:  # The parent died before the request took effect.
            os._exit(1)

    return in_child


def end_with_parent(parent: int) -> None:
    """End this process once its parent ends, or writes to or closes its standard input.

    It gets SIGTERM twice, as from an impatient user, and is killed if it is still there later.
    """

    def watch() -> None:
        # The pipe alone would not do, since a fork of the parent keeps it open.
        while os.getppid() == parent and not select.select([0], [], [], _CHECK_SECONDS)[0]:
            pass
        for seconds in (_CHECK_SECONDS, _CLEAN_UP_SECONDS):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(seconds)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def parent_lacks(file: os.stat_result) -> bool:
    """Return True if the parent process is known not to have this file or pipe open."""
    try:
        opened = Path(f"/proc/{parent_id()}/fd").iterdir()
        return not any(os.path.samestat(file, descriptor.stat()) for descriptor in opened)
    except OSError:
        return False


def start_detached(command: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
    """Start a process that has no terminal and may outlive this one. Raise OSError on failure."""
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env=environment,
        start_new_session=True,
    )
    threading.Thread(target=process.wait, daemon=True).start()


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
