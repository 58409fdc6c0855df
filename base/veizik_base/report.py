"""Lets the libraries tell a user what is going on, without printing."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

OnProgress = Callable[[str, int, int | None], object]  # takes a label, what is done, and the total
_SECONDS_BETWEEN_REPORTS = 0.1


class Reporter:
    """Receives notes, warnings and progress, and drops them. The command line prints them."""

    def note(self, message: str) -> None:
        """Report something that the user may want to know."""

    def warn(self, message: str) -> None:
        """Report something that the user should act on."""

    def task(
        self, label: str, total: int | None = None, unit: str = "bytes"
    ) -> AbstractContextManager[Callable[[int], None]]:
        """Report long work. Call the yielded function with how much is done so far."""
        return nullcontext(lambda done: None)


SILENT = Reporter()


@contextmanager
def progress_to(
    listener: OnProgress, label: str, total: int | None
) -> Iterator[Callable[[int], None]]:
    """Report a task's start, its last state, and at most ten states a second between the two."""
    latest, reported, reported_at = 0, 0, time.monotonic()

    def update(done: int) -> None:
        nonlocal latest, reported, reported_at
        latest = done
        if time.monotonic() - reported_at >= _SECONDS_BETWEEN_REPORTS:
            reported, reported_at = done, time.monotonic()
            listener(label, done, total)

    listener(label, 0, total)
    yield update
    if latest != reported:
        listener(label, latest, total)


def format_size(size: float) -> str:
    """Write a size in decimal units, as the Hub and disk makers count them."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(size) >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def list_values(values: dict[str, object]) -> str:
    """Write settings as "micro batch 512, repack on", leaving out those that are None."""
    return ", ".join(
        f"{name.replace('_', ' ')} {'on' if value is True else 'off' if value is False else value}"
        for name, value in values.items()
        if value is not None
    )


def plural(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 seat" or "1,200 seats"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
