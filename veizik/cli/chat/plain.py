"""Prints an answer as the model wrote it, for a pipe or a terminal with no cursor control."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from veizik.cli import console
from veizik.engine.progress import Progress

_LONG_READING_TOKENS = 128
_SLOW_SECONDS = 1


def write(text: str, stream: TextIO) -> None:
    """Write and flush text that the caller has already cleaned of control characters."""
    stream.buffer.write(text.encode())
    stream.buffer.flush()


def long_reading(progress: Progress) -> str:
    """Return the words for a prompt that takes a while, or else ""."""
    if progress.prompt_tokens - progress.reused_tokens < _LONG_READING_TOKENS:
        return ""
    rate = f", {progress.read_rate:.0f} a second" if progress.read_tokens else ""
    return f"{str(progress).capitalize()}{rate}…"


class StatusLine:
    """A passing line on a terminal's stderr. Whatever is printed next covers it."""

    def __init__(self) -> None:
        self._shown = ""

    def show(self, words: str) -> None:
        if words != self._shown and sys.stderr.isatty():
            words = console.clean(words)[: (os.get_terminal_size(2).columns or 80) - 1]
            write(f"{words:{len(self._shown)}}\r", sys.stderr)
            self._shown = words


@contextmanager
def status_if_slow(words: str) -> Iterator[None]:
    status = StatusLine()
    timer = threading.Timer(_SLOW_SECONDS, status.show, [words])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        status.show("")


class Plain:
    """The answer goes to stdout, and the thinking to stderr."""

    def __init__(self, show_answer: bool) -> None:
        self._show_answer = show_answer
        self._unfinished: TextIO | None = None
        self._status = StatusLine()

    def reading(self, progress: Progress) -> None:
        self._status.show(words := long_reading(progress))
        if words:
            done = progress.reused_tokens + progress.read_tokens
            console.event("progress", label="Reading", done=done, total=progress.prompt_tokens)

    def thinking(self, text: str) -> None:
        self._add(text, "dim", sys.stderr)

    def answer(self, text: str) -> None:
        self._status.show("" if self._show_answer else "Writing…")
        if self._show_answer:
            self._add(text, "", sys.stdout)

    def end_line(self) -> None:
        self._status.show("")
        if self._unfinished:
            write("\n", self._unfinished)
        self._unfinished = None

    def _add(self, text: str, style: str, stream: TextIO) -> None:
        if self._unfinished is not stream:
            self.end_line()
        self._unfinished = None if text.endswith("\n") else stream
        write(console.styled(text, style, stream), stream)


@contextmanager
def plain_output(*, show_answer: bool = True) -> Iterator[Plain]:
    listener = Plain(show_answer)
    try:
        yield listener
    finally:
        listener.end_line()
