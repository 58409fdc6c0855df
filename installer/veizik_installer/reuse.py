"""Finds a file's signed pieces in the files that a machine holds already."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from veizik_base import disk
from veizik_manifests.pieces import Piece, piece_digest


class Reusable:
    """The pieces of a wanted file, and the files, each with its own pieces, that may hold some."""

    def __init__(self, pieces: Sequence[Piece], files: Mapping[Path, Sequence[Piece]]) -> None:
        self.pieces = pieces
        self._listed: dict[str, list[tuple[Path, int]]] = defaultdict(list)
        for path, held in files.items():
            for piece in held:
                self._listed[piece.digest].append((path, piece.start))
        self._unlisted = {path: disk.size_of(path) for path, held in files.items() if not held}

    @property
    def listed_bytes(self) -> int:
        """How much the catalogues say can be copied."""
        return sum(it.end - it.start for it in self.pieces if self._listed[it.digest])

    def read(self, piece: Piece) -> bytes | None:
        for path, offset in self._places(piece):
            with suppress(OSError), path.open("rb") as file:
                file.seek(offset)
                if piece_digest(data := file.read(piece.end - piece.start)) == piece.digest:
                    return data
        return None

    def _places(self, piece: Piece) -> Iterator[tuple[Path, int]]:
        yield from self._listed[piece.digest]
        # In a version that was signed without pieces, one change moves all that follows alike.
        for path, size in self._unlisted.items():
            for offset in {piece.start, max(0, piece.start + size - self.pieces[-1].end)}:
                yield path, offset
