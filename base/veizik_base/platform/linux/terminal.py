"""Changes how the terminal takes keys, and looks at piped input without reading it."""

import fcntl
import select
import termios
from collections.abc import Callable
from contextlib import suppress


def stop_echo(terminal: int) -> Callable[[], None]:
    """Keep typed keys unseen and unchanged for a later read. Return the function that undoes it."""
    before = termios.tcgetattr(terminal)
    quiet = [*before]
    quiet[0] &= ~termios.ICRNL
    quiet[3] = quiet[3] & ~(termios.ECHO | termios.ICANON) | termios.NOFLSH
    termios.tcsetattr(terminal, termios.TCSANOW, quiet)

    def restore() -> None:
        with suppress(termios.error):  # The terminal has gone.
            termios.tcsetattr(terminal, termios.TCSANOW, before)

    return restore


def is_readable(pipe: int, seconds: float) -> bool:
    """Return whether a pipe has bytes, or has ended, within `seconds`."""
    return bool(select.select([pipe], [], [], seconds)[0])


def has_bytes(pipe: int) -> bool:
    try:
        return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def prepare_streams() -> None:
    """Make the standard streams behave as veizik expects, which on Linux they do."""
