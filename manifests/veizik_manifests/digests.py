"""File digests: SHA-256 because others publish it, BLAKE3 because it uses every core."""

import hashlib
import os
from collections.abc import Callable
from io import FileIO
from pathlib import Path

from blake3 import blake3
from msgspec import Struct

_MIN_CHUNK_BYTES, _CHUNK_BYTES = 64 << 10, 4 << 20
_MIN_BYTES_FOR_THREADS = 1 << 20  # in one chunk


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
        # The file is not mapped, since a mapped file that shrinks would kill this process. Getting
        # a buffer's memory costs more than hashing it, so a small file gets a small one.
        share = os.fstat(file.fileno()).st_size // 16
        buffer = memoryview(bytearray(min(max(share, _MIN_CHUNK_BYTES), _CHUNK_BYTES)))
        hasher = blake3(max_threads=blake3.AUTO if share >= _MIN_BYTES_FOR_THREADS else 1)
        while count := file.readinto(buffer):
            hasher.update(buffer[:count])
        return hasher.hexdigest()


def _from_start(source: Path | int) -> FileIO:
    """Open a path, or rewind a descriptor, which is left open afterwards."""
    if isinstance(source, int):
        os.lseek(source, 0, os.SEEK_SET)
    return FileIO(source, closefd=not isinstance(source, int))
