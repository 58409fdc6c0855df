"""File digests: SHA-256 because others publish it, BLAKE3 because it uses every core."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from blake3 import blake3
from msgspec import Struct

_CHUNK_BYTES = 4 << 20
_MIN_BYTES_FOR_THREADS, _MIN_BYTES_TO_MAP = 256 << 10, 256 << 20
# Every core can read a mapping at once, but a file that shrinks kills the process that mapped it.
# So a child does the mapping, one window at a time to keep its resident memory small.
_HASH_MAPPED = """
import mmap, posix, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.path.append(sys.argv[1])
from blake3 import blake3
hasher, size, step = blake3(max_threads=blake3.AUTO), posix.fstat(0).st_size, 64 << 20
for at in range(0, size, step):
    with mmap.mmap(0, min(step, size - at), access=mmap.ACCESS_READ, offset=at) as window:
        hasher.update(window)
print(hasher.hexdigest(), end="")
"""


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
        if size >= _MIN_BYTES_TO_MAP:
            packages = Path(sys.modules["blake3"].__path__[0]).parent
            command = [sys.executable or "", "-ISc", _HASH_MAPPED, str(packages)]
            with suppress(OSError, subprocess.CalledProcessError):
                digest = subprocess.check_output(command, stdin=file, stderr=subprocess.DEVNULL)
                if len(digest) == 64:  # A program that ignores SIGCHLD sees no exit code.
                    return digest.decode()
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
