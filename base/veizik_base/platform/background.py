"""Moves a command into the background once it has started."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from veizik_base.errors import MachineError, explaining

_MAX_OLD_LOG_BYTES = 1 << 20


def detach(log: Path) -> int | Callable[[], None]:
    """Fork. Call this before any thread has started.

    The child gets a function to call once it is ready, which sends its later output to `log`. The
    parent waits for that call and gets 0, or gets the child's exit code if the child ends first.
    """
    with explaining(f"write to {log}"):
        log.parent.mkdir(0o700, parents=True, exist_ok=True)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        if os.fstat(output).st_size > _MAX_OLD_LOG_BYTES:
            os.ftruncate(output, 0)
    heard, told = os.pipe()
    if child := os.fork():
        os.close(told)
        try:
            if os.read(heard, 1):
                return 0
        except BaseException:
            os.kill(child, signal.SIGTERM)
            raise
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) < 0:
            raise MachineError(
                f"The server was ended by a signal ({signal.strsignal(-code)}) as it started.",
                "Check that the machine has memory free, and try again.",
            )
        return code or 1
    os.close(heard)
    os.setsid()

    def ready() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir("/")
        with suppress(BrokenPipeError):
            os.write(told, b"1")
        os.close(told)

    return ready
