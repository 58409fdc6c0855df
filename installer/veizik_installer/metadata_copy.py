"""Takes a verified copy of a source's signed metadata, from which a folder can serve installs."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tuf.api.metadata import Metadata

from veizik_base.files import write_atomically
from veizik_installer.index import Index
from veizik_installer.remote import Body, Remote
from veizik_installer.sources import Folder, Source
from veizik_installer.store import Origin
from veizik_installer.trust import fetch_index

_TIMESTAMP = "timestamp.json"


@dataclass(frozen=True, kw_only=True)
class MetadataCopy:
    index: Index
    files: dict[str, bytes]
    expires_at: int  # when the first of its roles expires


def copy_metadata(source: Source, origin: Origin, trust: Path) -> MetadataCopy:
    """Fetch every file that a new machine would. Raises as `fetch_index` does.

    `trust` holds the newest metadata that this machine has seen, and is only read.
    """
    recorder = _Recorder(source)
    with tempfile.TemporaryDirectory() as scratch:
        new, seen, copy = (Path(scratch, name) for name in ("new", "seen", "copy"))
        index = fetch_index(recorder, origin, new)
        files = {name: bytes(data) for name, data in recorder.files.items()}
        # A new machine can't tell that metadata was replayed, but this one can.
        write_metadata(files, copy)
        if trust.is_dir():
            shutil.copytree(trust, seen, symlinks=False, copy_function=shutil.copyfile)
            fetch_index(Folder(copy), origin, seen)
        ends = [Metadata.from_file(str(role)).signed.expires for role in new.glob("*.json")]
    return MetadataCopy(index=index, files=files, expires_at=int(min(ends).timestamp()))


def write_metadata(files: dict[str, bytes], folder: Path) -> None:
    """Write the timestamp last, since it names all the rest."""
    for name in sorted(files, key=lambda name: name == _TIMESTAMP):
        write_atomically(folder / name, files[name])


class _Recorder:
    """A source that keeps whatever is read from it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.files: dict[str, bytearray] = {}

    def file(self, name: str, tag: str = "") -> Remote:
        return _RecordedFile(self._source.file(name, tag), name, self.files)


@dataclass(frozen=True)
class _RecordedFile:
    remote: Remote
    name: str
    files: dict[str, bytearray]

    @property
    def address(self) -> str:
        return self.remote.address

    @contextmanager
    def open(self, offset: int, end: int | None = None) -> Iterator[Body]:
        with self.remote.open(offset, end) as body:
            yield replace(body, chunks=self._keep(body.chunks))

    def _keep(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        self.files[self.name] = data = bytearray()
        for chunk in chunks:
            data += chunk
            yield chunk
