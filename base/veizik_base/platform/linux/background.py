"""Moves a command into the background by forking."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress

from veizik_base.errors import MachineError


def split() -> int | Callable[[], None]:
    """Give the child a function that says that it is ready, and the parent its exit code."""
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
        with suppress(BrokenPipeError):
            os.write(told, b"1")
        os.close(told)

    return ready
