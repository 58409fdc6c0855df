"""File digests: SHA-256 because others publish it, BLAKE3 because it uses every core."""

import hashlib
import os
from collections.abc import Callable
from io import FileIO
from pathlib import Path

from blake3 import blake3
from msgspec import Struct

_CHUNK_BYTES = 4 << 20
_MIN_BYTES_FOR_THREADS = 256 << 10


class Digests(Struct, frozen=True):
    size: int
    sha256: str
    blake3: str


class Digester:
    """Takes both digests in one pass, so that they describe the same bytes."""

    def __init__(self) -> None:
        self.size = 0
        self._sha256 = hashlib.sha256()
        self._blake3 = blake3()

    def update(self, data: bytes) -> None:
        self.size += len(data)
        self._sha256.update(data)
        self._blake3.update(data)

    def copy(self) -> "Digester":
        other = Digester()
        other.size = self.size
        other._sha256, other._blake3 = self._sha256.copy(), self._blake3.copy()
        return other

    def result(self) -> Digests:
        return Digests(self.size, self._sha256.hexdigest(), self._blake3.hexdigest())


def digest_file(source: Path | int, progress: Callable[[int], None] | None = None) -> Digests:
    digester = Digester()
    with _from_start(source) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digester.update(chunk)
            if progress:
                progress(digester.size)
    return digester.result()


def blake3_file(source: Path | int) -> str:
    """Return a file's BLAKE3 digest, which is the one that every start checks."""
    with _from_start(source) as file:
        size = os.fstat(file.fileno()).st_size
        if size < _MIN_BYTES_FOR_THREADS:
            return blake3(file.readall()).hexdigest()
        # The file is not mapped, since a mapped file that shrinks would kill this process.
        hasher = blake3(max_threads=blake3.AUTO)
        buffer = memoryview(bytearray(min(size, _CHUNK_BYTES)))
        while count := file.readinto(buffer):
            hasher.update(buffer[:count])
        return hasher.hexdigest()


def _from_start(source: Path | int) -> FileIO:
    """Open a path, or rewind a descriptor, which is left open afterwards."""
    if isinstance(source, int):
        os.lseek(source, 0, os.SEEK_SET)
    return FileIO(source, closefd=not isinstance(source, int))
