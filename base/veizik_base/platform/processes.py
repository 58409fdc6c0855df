"""Starts child processes of several kinds, and asks what other processes are doing."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from veizik_base.platform.terminal import is_readable

if sys.platform == "win32":
    from veizik_base.platform.windows.processes import *
else:
    from veizik_base.platform.linux.processes import *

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
    return [python_program(), "-I", "-c", program, *map(str, arguments)]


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


def end_with_parent(parent: int) -> None:
    """End this process once its parent ends, or writes to or closes its standard input.

    It gets SIGTERM twice, as from an impatient user, and is killed if it is still there later.
    """

    def watch() -> None:
        # The pipe alone would not do, since a fork of the parent keeps it open.
        while has_parent(parent) and not is_readable(0, _CHECK_SECONDS):
            pass
        for seconds in (_CHECK_SECONDS, _CLEAN_UP_SECONDS):
            terminate_self()
            time.sleep(seconds)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def start_detached(command: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
    """Start a process that has no terminal and may outlive this one. Raise OSError on failure."""
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env=environment,
        **APART,
    )
    threading.Thread(target=process.wait, daemon=True).start()
