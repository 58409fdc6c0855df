"""Makes the console and pipes behave as on Linux, and looks at piped input without reading it."""

import ctypes
import io
import msvcrt
import signal
import sys
import time
from collections.abc import Callable

import pywintypes
import win32pipe

_ESCAPE_SEQUENCES = 4  # ENABLE_VIRTUAL_TERMINAL_PROCESSING


def prepare_streams() -> None:
    """Use UTF-8 and plain line feeds, show colours, and take Ctrl-Break as Ctrl-C."""
    signal.signal(signal.SIGBREAK, signal.default_int_handler)
    kernel, mode = ctypes.WinDLL("kernel32"), ctypes.c_ulong()
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
            if stream is not sys.stdin:
                handle = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno()))
                if kernel.GetConsoleMode(handle, ctypes.byref(mode)):
                    kernel.SetConsoleMode(handle, mode.value | _ESCAPE_SEQUENCES)
                else:
                    stream.reconfigure(newline="\n")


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
