"""Checks that a weights file has the bytes that were pinned.

A pin holds a SHA-256, which is slow to compute. The first check also records the BLAKE3 of the same
bytes, and later checks use that. Records only save time: without one, SHA-256 is computed again.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path

from veizik_base.errors import IntegrityError, MachineError, reading
from veizik_base.records import RecordFormat
from veizik_base.report import Reporter
from veizik_base.schema import Digest, Schema
from veizik_manifests.catalogue import File
from veizik_manifests.digests import Digests, blake3_file, digest_file

_LOG = logging.getLogger(__name__)


class _Known(Schema, frozen=True):
    blake3: Digest
    file: str  # the size, times and inode of the file that last matched


_KNOWN = RecordFormat(_Known)


class DigestCache:
    """Checks files against their pins, and remembers the BLAKE3 that goes with each SHA-256.

    With `quick`, it trusts a file whose size, times and inode are as when it last matched. It
    also reads the records in `shared`, which another account keeps.
    """

    def __init__(
        self, folder: Path, reporter: Reporter, *, quick: bool = False, shared: Path | None = None
    ) -> None:
        self._shared = shared
        self._folder, self._reporter, self._quick = folder, reporter, quick
        self._hashed: set[tuple[str, str]] = set()  # so that one command reads each file once

    def pin(self, path: Path) -> File:
        """Read the whole file, and return a pin of its present size and SHA-256."""
        with reading(path), path.open("rb") as file:
            found = self._digest(path, file.fileno())
        return File(path.name, found.size, found.sha256)

    def record(self, path: Path, found: Digests) -> None:
        """Remember the digests that were taken while `path` was downloaded."""
        with reading(path):
            self._remember(found.sha256, found.blake3, path.stat())

    def matches(self, path: Path, pin: File) -> bool:
        with reading(path):
            if path.stat().st_size != pin.size:  # Opening a pipe would wait for a writer.
                return False
            with path.open("rb") as file:
                return self.matches_open(path, file.fileno(), pin)

    def matches_open(self, path: Path, descriptor: int, pin: File) -> bool:
        """Check the file that was opened at `path`, whatever that path names by now."""
        with reading(path):
            status = os.fstat(descriptor)
            if status.st_size != pin.size:
                return False
            if (pin.sha256, _identity(status)) in self._hashed:
                return True
            known, identity = self._recall(pin.sha256)
            if self._quick and identity == _identity(status):
                _LOG.debug("Did not read %s, which looks unchanged since its last check.", path)
                return True
            if known and blake3_file(descriptor) == known:
                self._hashed.add((pin.sha256, _identity(status)))
                if self._quick:
                    self._remember(pin.sha256, known, status)
                return True
            _LOG.debug("No recorded BLAKE3 matches %s, so its SHA-256 is computed.", path)
            return self._digest(path, descriptor).sha256 == pin.sha256

    def still_matches(self, descriptor: int, pin: File) -> bool:
        """Hash an open file that matched earlier. Another program may be writing to it."""
        if known := self._recall(pin.sha256)[0]:
            return blake3_file(descriptor) == known
        return digest_file(descriptor).sha256 == pin.sha256

    def is_sound(self, path: Path, pin: File) -> bool:
        """Return whether a download is here and unchanged, and warn if it has changed."""
        if not path.is_file():
            return False
        if not (sound := self.matches(path, pin)):
            self._reporter.warn(f"{path} does not match its digest, so it is fetched again.")
        return sound

    def _digest(self, path: Path, descriptor: int) -> Digests:
        status = os.fstat(descriptor)
        if status.st_size < 100e6:  # It would be done before a progress bar could be drawn.
            found = digest_file(descriptor)
        else:
            with self._reporter.task(f"Checking {path.name}", status.st_size) as progress:
                found = digest_file(descriptor, progress)
        self._remember(found.sha256, found.blake3, status)
        return found

    def _recall(self, sha256: str) -> tuple[str, str]:
        for folder in filter(None, (self._folder, self._shared)):
            with suppress(IntegrityError, MachineError):
                if known := _KNOWN.read(folder / f"{sha256}.json"):
                    return known.blake3, known.file
        return "", ""

    def _remember(self, sha256: str, blake3: str, status: os.stat_result) -> None:
        self._hashed.add((sha256, _identity(status)))
        with suppress(MachineError):  # A start must work where nothing can be written.
            _KNOWN.write(self._folder / f"{sha256}.json", _Known(blake3, _identity(status)))


def _identity(status: os.stat_result) -> str:
    parts = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return ":".join(map(str, parts))
