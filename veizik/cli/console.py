"""Prints all output: results to stdout and the rest to stderr, without control characters."""

import io
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from veizik_base import errors
from veizik_base.hints import Hint
from veizik_base.report import Reporter, format_size, progress_to

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_EXIT_CODES: dict[type[errors.VeizikError], int] = {
    errors.MachineError: 1,
    errors.UsageError: 2,
    errors.InputError: 3,
    errors.IntegrityError: 4,
    errors.UnavailableError: 6,
    errors.NotActivatedError: 70,
    errors.NotAllowedError: 74,
}
_STYLES = {"bold": "1", "dim": "2", "red": "1;31", "green": "32", "yellow": "33", "cyan": "36"}
_CONTROLS = dict.fromkeys(c for c in (*range(0x20), *range(0x7F, 0xA0)) if chr(c) not in "\n\t")
_SECONDS_BETWEEN_LINES = 20
_SECONDS_OF_SPEED = 10
_wording: list[Callable[[str], str]] = [str]
_event_streams: list[TextIO] = []  # the real stderr, with --events
_WRITING_EVENT = threading.RLock()


def clean(text: str) -> str:
    """Remove the control characters with which text could steer a terminal."""
    return text.translate(_CONTROLS).encode(errors="replace").decode()


def styled(text: str, style: str, stream: TextIO) -> str:
    text = clean(text)
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not stream.isatty()
    return text if plain or not style else f"\x1b[{_STYLES[style]}m{text}\x1b[0m"


def say(text: str = "", style: str = "") -> None:
    _line(sys.stdout, styled(text, style, sys.stdout))


def say_marked(mark: str, style: str, text: str) -> None:
    """Print a line in which only the leading `mark` is styled."""
    _line(sys.stdout, styled(mark, style, sys.stdout) + clean(text))


def say_json(value: object) -> None:
    _line(sys.stdout, json.dumps(value, indent=2, default=str))


def word_advice_with(word: Callable[[str], str]) -> None:
    """Pass each later hint through `word`, in notes, warnings and errors."""
    _wording[:] = [word]


def advice(text: str) -> str:
    return _wording[0](text) if isinstance(text, Hint) else text


def write_events() -> None:
    """Make stderr JSON lines. What any other code writes there becomes a note for each line."""
    _event_streams[:] = [sys.stderr]
    sys.stderr = io.TextIOWrapper(_NoteLines(), "utf-8", "replace", write_through=True)


def event(kind: str, **fields: object) -> bool:
    """Write an event if --events was given, and return whether it was."""
    for stream in _event_streams:
        with _WRITING_EVENT:
            _line(stream, json.dumps({"event": kind, **fields}))
    return bool(_event_streams)


class _NoteLines(io.BytesIO):
    _unfinished = b""

    def write(self, data: Any) -> int:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            note(line.decode(errors="replace"))
        return len(data)


def note(text: str = "", style: str = "") -> None:
    if not _event_streams:
        _line(sys.stderr, styled(advice(text), style, sys.stderr))
    elif text:
        event("note", message=clean(advice(text)))


def warn(text: str) -> None:
    text = clean(advice(text))
    if not event("warning", message=text):
        _line(sys.stderr, f"{styled('warning:', 'yellow', sys.stderr)} {text}")


def error(message: str, hint: str = "", code: int = 1) -> None:
    message, hint = clean(advice(message)), clean(advice(hint))
    if not event("error", code=code, message=message, hint=hint):
        _line(sys.stderr, f"{styled('error:', 'red', sys.stderr)} {message}")
        if hint:
            note(hint)


def failure(cause: errors.VeizikError) -> int:
    """Print an error, and return its exit code."""
    code = next((code for kind, code in _EXIT_CODES.items() if isinstance(cause, kind)), 1)
    error(cause.message, cause.hint, code)
    return code


def table(rows: Sequence[Sequence[object]], headings: Sequence[str] = ()) -> None:
    """Print aligned columns that never wrap, so that ids and paths can be copied."""
    lines = [[" ".join(clean(str(cell)).splitlines()) for cell in row] for row in (headings, *rows)]
    lines = [line for line in lines if line]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = zip(line, widths, strict=True)
        text = "  ".join(cell + " " * (width - _width(cell)) for cell, width in cells)
        say(text.rstrip(), "bold" if headings and number == 0 else "")


def apart_from(output: Path) -> AbstractContextManager[object]:
    """Print the block's results to stderr if `output` is stdout, so that they stay out of it."""
    from veizik_base.files import is_stdout

    return redirect_stdout(sys.stderr if is_stdout(output) else sys.stdout)


def _width(text: str) -> int:
    """Return how many columns the text fills in a terminal."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # It is slow to import, and most tables don't need it.

    return cell_len(text)


def _line(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, errors="replace").decode(encoding) + "\n")
    stream.flush()


class _ConsoleReporter(Reporter):
    def note(self, message: str) -> None:
        note(message)

    def warn(self, message: str) -> None:
        warn(message)

    def task(
        self, label: str, total: int | None = None, unit: str = "bytes"
    ) -> AbstractContextManager[Callable[[int], None]]:
        speed = _Speed()

        def amount(done: int) -> str:
            show = format_size if unit == "bytes" else str
            text = f"{show(done)} of {show(total)}" if total else show(done) if done else ""
            if unit != "bytes":
                return text and f"{text} {unit}"
            if total and (rate := speed.at(done)) > 0:
                minutes, seconds = divmod(round((total - done) / rate), 60)
                left = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
                text += f", {format_size(rate)}/s, {left} left"
            return text

        if _event_streams:
            return progress_to(_progress_event, clean(label), total)
        return (_bar if sys.stderr.isatty() else _lines)(clean(label), total, amount)


class _Speed:
    """The rate of the last few seconds. What a resumed download starts with does not count."""

    def __init__(self) -> None:
        self._marks: list[tuple[float, int]] = []

    def at(self, done: int) -> float:
        now = time.monotonic()
        if not self._marks or now - self._marks[-1][0] >= 1:
            self._marks = [*self._marks[-_SECONDS_OF_SPEED:], (now, done)]
        then, before = self._marks[0]
        return (done - before) / (now - then) if now - then >= 0.5 else 0


def _progress_event(label: str, done: int, total: int | None) -> None:
    event("progress", label=label, done=done, total=total)


@contextmanager
def _lines(
    label: str, total: int | None, amount: Callable[[int], str]
) -> Iterator[Callable[[int], None]]:
    """Show progress in a log, as one line at the start and one now and then."""
    note(label)
    last = time.monotonic()

    def update(done: int) -> None:
        nonlocal last
        text = amount(done)  # Each call also feeds the rate.
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            note(f"{label}: {text}")

    yield update


@contextmanager
def _bar(
    label: str, total: int | None, amount: Callable[[int], str]
) -> Iterator[Callable[[int], None]]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[amount]}"),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=5,
    ) as bar:
        task = bar.add_task(label, total=total, amount="")
        yield lambda done: bar.update(task, completed=done, amount=amount(done))


class _DebugLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.DEBUG:
            note(f"debug: {self.format(record)}", "dim")


def show_debug_log() -> None:
    """Print veizik's own debug lines. Other libraries' lines could hold a token or an address."""
    for package in (
        "veizik",
        "veizik_base",
        "veizik_installer",
        "veizik_licensing",
        "veizik_manifests",
    ):
        logging.getLogger(package).setLevel(logging.DEBUG)
        logging.getLogger(package).addHandler(_DebugLines())


REPORTER: Reporter = _ConsoleReporter()
