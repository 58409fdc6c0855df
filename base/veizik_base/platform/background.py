"""Moves a command into the background once it has started."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from veizik_base.errors import explaining
from veizik_base.platform.accounts import make_folder

if sys.platform == "win32":
    from veizik_base.platform.windows.background import split
else:
    from veizik_base.platform.linux.background import split

_MAX_OLD_LOG_BYTES = 1 << 20


def detach(log: Path) -> int | Callable[[], None]:
    """Split into two processes. Call this before any thread has started.

    The child gets a function to call once it is ready, which sends its later output to `log`. The
    parent waits for that call and gets 0, or gets the child's exit code if the child ends first.
    """
    with explaining(f"write to {log}"):
        make_folder(log.parent, 0o700)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        if os.fstat(output).st_size > _MAX_OLD_LOG_BYTES:
            os.ftruncate(output, 0)
    if isinstance(tell_parent := split(), int):
        return tell_parent

    def ready() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        tell_parent()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir("/")

    return ready
