"""Makes the console and pipes behave as on Linux, and looks at piped input without reading it."""

import ctypes
import errno
import io
import msvcrt
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import pywintypes
import win32pipe

_ESCAPE_SEQUENCES = 4  # ENABLE_VIRTUAL_TERMINAL_PROCESSING


class _Output(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as cause:  # This is how Windows says that a pipe's reader has gone.
            if cause.errno == errno.EINVAL:
                raise BrokenPipeError from cause
            raise


def prepare_streams() -> None:
    """Use UTF-8 and plain line feeds, show colours, and take Ctrl-Break as Ctrl-C."""
    signal.signal(signal.SIGBREAK, signal.default_int_handler)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors=sys.stdin.errors)
        if sys.stdin.isatty() and not _is_console(0):  # NUL passes for a terminal.
            source, sink = os.pipe()
            os.close(sink)
            os.dup2(source, 0)
    for number, name in (1, "stdout"), (2, "stderr"):
        if (stream := getattr(sys, name)) and _is_console(number, add=_ESCAPE_SEQUENCES):
            os.environ.setdefault("TERM", "xterm")  # No shell of Windows's sets it.
        elif stream:
            raw = io.BufferedWriter(_Output(number, "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(raw, "utf-8", stream.errors, "\n", number == 2))


def _is_console(descriptor: int, add: int = 0) -> bool:
    """Return whether it is a console, and if so add a bit to its mode."""
    kernel, mode = ctypes.WinDLL("kernel32"), ctypes.c_ulong()
    handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
    if found := bool(kernel.GetConsoleMode(handle, ctypes.byref(mode))):
        kernel.SetConsoleMode(handle, mode.value | add)
    return found


def stop_echo(terminal: int) -> Callable[[], None]:
    return lambda: None  # A console shows keys only while a program reads them.


def is_readable(pipe: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while _waiting(pipe) == 0:
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.01)
    return True


def has_bytes(pipe: int) -> bool:
    return bool(_waiting(pipe))


def _waiting(pipe: int) -> int | None:
    """Return how many bytes a pipe holds, or None if it has ended or is no pipe."""
    try:
        return int(win32pipe.PeekNamedPipe(msvcrt.get_osfhandle(pipe), 0)[1])
    except pywintypes.error:
        return None
