"""Moves a command into the background by running it again, since Windows can't fork."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from veizik_base.platform.windows.processes import APART

_MARK = "VEIZIK_DETACHED"
_READY = b"\0\n"  # the child's last line on each stream


def split() -> int | Callable[[], None]:
    if os.environ.pop(_MARK, ""):
        return _say_ready
    child = subprocess.Popen(
        [sys.executable, *sys.orig_argv[1:]],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, _MARK: "1"},
        **APART,
    )
    ready = threading.Event()

    def relay(source: IO[bytes], target: IO[bytes]) -> None:
        while (line := source.readline()) not in (b"", _READY):
            target.write(line)
            target.flush()
        if line:
            ready.set()

    # With --events, sys.stderr would wrap the child's events in others.
    pairs = ((child.stdout, sys.stdout), (child.stderr, sys.__stderr__ or sys.stderr))
    relays = [threading.Thread(target=relay, args=(a, b.buffer), daemon=True) for a, b in pairs]
    try:
        for thread in relays:
            thread.start()
        while busy := next((thread for thread in relays if thread.is_alive()), None):
            busy.join(0.1)
    except BaseException:
        child.kill()
        raise
    return 0 if ready.is_set() else child.wait() or 1


def _say_ready() -> None:
    for stream in (1, 2):
        with suppress(OSError):
            os.write(stream, _READY)
