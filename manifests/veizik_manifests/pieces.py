"""The pieces of a signed file, which let a download reuse what a machine holds already.

A catalogue lists them as one text, `LENGTH:DIGEST LENGTH:DIGEST …`, so that a start need not parse
them. The digests are short, since the whole file's SHA-256 still decides.
"""

import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

MAX_PIECE_BYTES = 16 << 20


class Piece(NamedTuple):
    start: int
    end: int
    digest: str


class PieceDigester:
    def __init__(self, start: bytes = b"") -> None:
        self._hasher = blake3(start)

    def update(self, data: bytes) -> None:
        self._hasher.update(data)

    def result(self) -> str:
        return self._hasher.hexdigest(16)


def piece_digest(data: bytes) -> str:
    return PieceDigester(data).result()


def describe_pieces(path: Path, cuts: Iterable[int]) -> str:
    """Cut a file at these offsets, and wherever a piece would be too long."""
    words = []
    with path.open("rb") as file:
        for start, end in pairwise(sorted({0, *cuts, path.stat().st_size})):
            for offset in range(start, end, MAX_PIECE_BYTES):
                data = file.read(min(MAX_PIECE_BYTES, end - offset))
                words.append(f"{len(data)}:{piece_digest(data)}")
    return " ".join(words)


def parse_pieces(text: str, size: int) -> list[Piece]:
    """Return the pieces, or none unless they make up a file of that size."""
    pieces, end = [], 0
    for length, digest in re.findall(r"\b([1-9][0-9]{0,7}):([0-9a-f]{32})\b", text):
        pieces.append(Piece(end, end := end + int(length), digest))
    fits = end == size and all(it.end - it.start <= MAX_PIECE_BYTES for it in pieces)
    return pieces if fits else []
