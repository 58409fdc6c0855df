"""How the libraries tell a user what is going on, without printing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Reporter:
    """Says nothing. The command line overrides each method."""

    def note(self, message: str) -> None:
        """Something that the user may want to know."""

    def warn(self, message: str) -> None:
        """Something that the user should act on."""

    @contextmanager
    def task(
        self, label: str, total: int | None = None, unit: str = "bytes"
    ) -> Iterator[Callable[[int], None]]:
        """Long work. Call the yielded function with how much is done so far."""
        yield lambda done: None


SILENT = Reporter()


def format_size(size: float) -> str:
    """Bytes in decimal units, as the Hub and disk makers count them."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(size) >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
