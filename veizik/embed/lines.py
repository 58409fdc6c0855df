"""Reads a stream of any size as batches of lines."""

import codecs
import io
import json
import re
from collections.abc import Iterator

from veizik_base.errors import InputError, reading

MAX_LINE = 8_000_000  # characters
_READ_BYTES = 1 << 16
# Bytes that can't be decoded arrive as surrogates.
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read_lines(stream: io.BufferedReader) -> Iterator[list[str]]:
    """Yield the lines that have arrived, so that a program can send one and wait for its answer.

    Raise InputError at a line that is not text or is too long, after yielding those before it.
    """
    count, rest = 0, ""
    for text in _decode(stream):
        *lines, rest = (rest + text).split("\n")
        for index, line in enumerate([*lines, rest]):
            if len(line) > MAX_LINE:
                fault, hint = f"is over the limit of {MAX_LINE:,} characters", "Split it."
            elif NOT_TEXT.search(line if index < len(lines) else line[-len(text) :]):
                fault, hint = "is not UTF-8 or UTF-16 text", "Save it as UTF-8."
            else:
                continue
            yield lines[:index]
            raise InputError(f"Line {count + index + 1:,} of the input {fault}.", hint)
        count += len(lines)
        yield lines
    if rest:
        yield [rest]


def _decode(stream: io.BufferedReader) -> Iterator[str]:
    def read() -> bytes:
        with reading("standard input"):
            return stream.read1(_READ_BYTES)

    data = read()
    while len(data) < 4 and b"\n" not in data and (more := read()):
        data += more
    encoding = json.detect_encoding(data)
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(encoding)("surrogateescape"), translate=True
    )
    try:
        while data:
            yield decoder.decode(data)
            data = read()
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        yield "\0"
