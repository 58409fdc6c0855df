"""Draws an answer on a terminal as Markdown, while it arrives."""

import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from operator import eq

from rich.cells import chop_cells
from rich.color import ColorSystem
from rich.console import Console
from rich.text import Text

from veizik.cli import console
from veizik.cli.chat.markdown import Pending, advance
from veizik.cli.chat.plain import long_reading, write
from veizik.engine.progress import Progress
from veizik_base.platform.terminal import stop_echo

_STYLING = Console()
_SHORTEST_FRAME = 0.03
# Drawing takes a core from the engine, so it rests for this many times as long as it worked.
_REST_FACTOR = 20
_LONGEST_FRAME = 0.5
_BRACKETED_PASTE_ON, _BRACKETED_PASTE_OFF = "\x1b[?2004h", "\x1b[?2004l"
# If the terminal thinks a character wider than we do, a row must still be one row.
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"
# Row by row, because clearing down from the top row makes some terminals save it as history.
_ERASE_ROW_ABOVE = "\r\x1b[A\x1b[2K"


class Screen:
    """Finished lines are written once. Below them, the rows that may change are drawn again."""

    def __init__(self) -> None:
        self._pending = Pending()
        self._arrived: list[str] = []
        self._thinking = self._started = False
        self._rows: list[str] = []
        self._next_frame = 0.0

    def reading(self, progress: Progress) -> None:
        words = long_reading(progress) or "…"
        with _ctrl_c_deferred():
            self._draw([], [Text(words, "dim")])

    def thinking(self, text: str) -> None:
        self._add(text, thinking=True)

    def answer(self, text: str) -> None:
        self._add(text, thinking=False)

    def finish(self) -> None:
        self._frame(last=True)

    def _add(self, text: str, *, thinking: bool) -> None:
        if self._started and thinking != self._thinking:
            self._frame(last=True)
            console.say()
        self._thinking, self._started = thinking, True
        self._arrived.append(console.clean(text))
        if (began := time.monotonic()) >= self._next_frame:
            worked = time.thread_time()
            self._frame(last=False)
            worked = time.thread_time() - worked
            rest = min(worked * _REST_FACTOR, max(_LONGEST_FRAME, worked * 4))
            self._next_frame = began + max(_SHORTEST_FRAME, rest)

    def _frame(self, *, last: bool) -> None:
        pending = self._pending._replace(source=self._pending.source + "".join(self._arrived))
        frame = advance(pending, _size().columns - 1, last=last)
        with _ctrl_c_deferred():
            self._draw(frame.finished, frame.open)
            self._pending, self._arrived = frame.pending, []

    def _draw(self, finished: Sequence[Text], changing: Sequence[Text]) -> None:
        size = _size()
        # A row that has scrolled away can't be drawn again, so only the last screenful is shown.
        height = max(1, size.lines - 1)
        folded = [row for line in changing[-height:] for row in _folded(line, size.columns - 1)]
        lines = [self._styled(line) for line in finished]
        rows = [self._styled(row) for row in folded[-height:]]
        same = sum(takewhile(bool, map(eq, self._rows, lines + rows)))
        text = _ERASE_ROW_ABOVE * (len(self._rows) - same)
        text += "".join(f"{line}\n" for line in lines[same:])
        if new := rows[max(0, same - len(lines)) :]:
            text += _NO_WRAP + "".join(f"{row}\n" for row in new) + _WRAP
        self._rows = rows
        write(text, sys.stdout)

    def _styled(self, line: Text) -> str:
        """Add escape codes, after removing any control character that a Markdown entity spelt."""
        if os.environ.get("NO_COLOR"):
            return console.clean(line.plain)
        line = Text.assemble(line)
        if self._thinking:
            line.stylize("dim")
        return "".join(
            style.render(console.clean(words), color_system=ColorSystem.STANDARD)
            if style
            else console.clean(words)
            for words, style, _ in line.render(_STYLING)
        )


def _folded(line: Text, width: int) -> list[Text]:
    line = line.copy()
    line.expand_tabs(8)
    ends, end = [], 0
    for piece in chop_cells(line.plain, max(2, width))[:-1]:
        ends.append(end := end + len(piece))
    return list(line.divide(ends))


def _size() -> os.terminal_size:
    with suppress(OSError):
        if all(size := os.get_terminal_size(sys.stdout.fileno())):
            return size
    return os.terminal_size((80, 24))


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Delay Ctrl-C until the block ends, so that the screen and our record of it agree."""
    pressed: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if pressed:
        raise KeyboardInterrupt


@contextmanager
def markdown_output() -> Iterator[Screen]:
    """Yield a Screen. Typing is not echoed meanwhile, since that would move the rows."""
    screen, restore_echo = Screen(), stop_echo(sys.stdout.fileno())
    try:
        write(_BRACKETED_PASTE_ON, sys.stdout)
        yield screen
    finally:
        with _ctrl_c_deferred():
            try:
                screen.finish()
                write(_BRACKETED_PASTE_OFF, sys.stdout)
            finally:
                restore_echo()
