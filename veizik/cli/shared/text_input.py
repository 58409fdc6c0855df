"""Reads the text that a command is given, as an argument or on standard input."""

import json
import os
import re
import stat
import sys
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import cast

from veizik.cli import console
from veizik_base.errors import InputError, UsageError, reading
from veizik_base.files import decode_text
from veizik_base.platform.processes import parent_lacks
from veizik_base.platform.terminal import has_bytes, is_readable
from veizik_base.report import plural

MAX_TEXT_BYTES = 8 << 20
_WAIT_SECONDS = 2
_STDIN = 0
_NOT_IN_TEXT = "[\ufffd\x01-\x06\x0e-\x1a\x1c-\x1f]"


def argument_text(text: str, what: str) -> str:
    """Return an argument as valid text. Raise UsageError if it is not UTF-8."""
    if text.encode(errors="replace").decode() == text:
        return text
    try:  # In an ASCII locale, valid UTF-8 arrives undecoded.
        return os.fsencode(text).decode()
    except UnicodeError as cause:
        raise UsageError(
            f"The {what} is not valid UTF-8.", "Check your terminal's encoding."
        ) from cause


def read_stdin(what: str) -> str:
    """Read standard input to its end. `what` names it in errors."""
    data = bytearray()
    while len(data) <= MAX_TEXT_BYTES:
        # A read might not wait, or might outlast a signal that another thread takes.
        while not is_readable(sys.stdin.fileno(), 0.2):
            pass
        if not (piece := cast(BufferedReader, sys.stdin.buffer).read1(1 << 16)):
            break
        data += piece
    return _decode(bytes(data), what)


def read_prompt_file(path: Path, what: str) -> str:
    """Read a file whose text is for a model, as `read_stdin` reads standard input."""
    with reading(f"the {what} {path}"), path.open("rb") as file:
        return _decode(file.read(MAX_TEXT_BYTES + 1), f"{what} {path}")


def _decode(data: bytes, what: str) -> str:
    """Decode text for a model, which can read past a few bad bytes. Refuse binary data."""
    try:
        return decode_text(data, what, MAX_TEXT_BYTES)
    except InputError as refusal:
        if not isinstance(cause := refusal.__cause__, UnicodeDecodeError):
            raise
        encoding = json.detect_encoding(data)
        text = data.decode(encoding, "replace")
        # Almost any bytes pass as UTF-16, so only a cut in the last letter is forgiven there.
        forgivable = encoding.startswith("utf-8") or cause.end == len(data)
        rest = len(re.sub(_NOT_IN_TEXT, "", text))
        if not forgivable or "\0" in text or len(text) - rest > min(2 + rest // 3, 2 * rest):
            raise
        console.warn(
            f"{refusal.message} What could not be read is replaced with U+FFFD. "
            "Save the text as UTF-8."
        )
        return text.replace("\r\n", "\n").replace("\r", "\n")


def stdin_lines() -> Iterator[str]:
    """Yield each line as it arrives, so that another program can hold a conversation."""
    source = sys.stdin.buffer
    while data := source.readline(MAX_TEXT_BYTES + 1):
        if not json.detect_encoding(data).startswith("utf-8"):
            data += source.read(MAX_TEXT_BYTES)  # UTF-16 and UTF-32 can't be cut at a byte.
        yield from _decode(data, "input").removesuffix("\n").split("\n")


def optional_stdin() -> str:
    """Return the text on standard input if it seems meant for this command, and else ""."""
    if (status := _redirected()) is None or not _is_meant(status):
        return ""
    text = read_stdin("input")
    if not text.strip():
        if _in_a_pipeline(status):  # The command before may have failed.
            console.warn("The piped input is empty.")
    elif stat.S_ISFIFO(status.st_mode) and not parent_lacks(status):
        # The pipe may be a loop's, whose remaining lines have now gone.
        lines = plural(len(text.splitlines()), "line")
        console.note(f"Added {lines} of standard input. --no-stdin leaves it unread.", "dim")
    return text


def _is_meant(status: os.stat_result) -> bool:
    """Return whether standard input is meant for this command, and warn where that is a guess.

    ssh and job runners leave a pipe open with nothing in it, and a `while read` loop shares its
    file with the commands in it.
    """
    if stat.S_ISREG(status.st_mode):
        position = os.lseek(_STDIN, 0, os.SEEK_CUR)
        if 0 < position < status.st_size:
            _warn_unread("is a file that another command is reading")
        return position == 0
    if is_readable(_STDIN, _WAIT_SECONDS):
        return True
    if _in_a_pipeline(status):
        console.note("Waiting for the piped input.", "dim")
        return True
    _warn_unread(f"had nothing for {_WAIT_SECONDS} seconds")
    return False


def stdin_has_text() -> bool:
    """Return whether text was piped to this command, without reading any or waiting."""
    if (status := _redirected()) is None:
        return False
    if stat.S_ISREG(status.st_mode):
        return os.lseek(_STDIN, 0, os.SEEK_CUR) == 0 < status.st_size
    return has_bytes(_STDIN) if is_readable(_STDIN, 0) else _in_a_pipeline(status)


def _redirected() -> os.stat_result | None:
    """Return the status of standard input if it is a file, a pipe or a socket."""
    status = os.fstat(_STDIN)
    kinds = (stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK)
    return status if stat.S_IFMT(status.st_mode) in kinds else None


def _in_a_pipeline(status: os.stat_result) -> bool:
    """Return whether the pipe was made for this command. A shell keeps no end of such a pipe."""
    return stat.S_ISFIFO(status.st_mode) and parent_lacks(status)


def _warn_unread(reason: str) -> None:
    console.warn(
        f"Standard input {reason}, so it is left out. "
        "--stdin reads it anyway, and --no-stdin leaves it out at once."
    )
