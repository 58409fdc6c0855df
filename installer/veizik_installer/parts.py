"""Cuts a large file into parts for a release, and reads such parts as one file."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from veizik_installer import web
from veizik_installer.download import Body, LocalFile, Remote, too_long, wrong_size
from veizik_installer.model_records import AcceptedModel
from veizik_installer.sources import Source
from veizik_installer.web import TransientError


def released_weights(source: Source, model: AcceptedModel, sha256: str) -> Remote:
    """Return a public model's weights file, which a release holds whole or in parts."""
    blob = next(blob for blob in model.blobs if blob.sha256 == sha256)
    parts = [(source.file(name, model.tag), part.size) for name, part in blob.released_as.items()]
    return Joined(parts) if blob.parts else parts[0][0]


@dataclass(frozen=True)
class Slice:
    """`size` bytes of a local file, from `start`."""

    file: LocalFile
    start: int
    size: int

    @property
    def address(self) -> str:
        return self.file.address

    @contextmanager
    def open(self, offset: int) -> Iterator[Body]:
        with self.file.open(self.start + offset) as body:
            yield Body(offset, self.size, _first_bytes(body.chunks, self.size - offset))


def _first_bytes(chunks: Iterator[bytes], count: int) -> Iterator[bytes]:
    while count > 0 and (chunk := next(chunks, b"")):
        yield chunk[:count]
        count -= len(chunk)


@dataclass(frozen=True)
class Joined:
    """A file that a source holds in parts, each given with its size."""

    parts: Sequence[tuple[Remote, int]]

    @property
    def address(self) -> str:
        return f"{self.parts[0][0].address} with its other parts"

    @contextmanager
    def open(self, offset: int) -> Iterator[Body]:
        with closing(self._chunks(offset)) as chunks:
            yield Body(offset, None, chunks)

    def _chunks(self, offset: int) -> Generator[bytes, None, None]:
        for part, size in self.parts:
            if offset < size:
                yield from self._rest_of(part, offset, size)
            offset = max(0, offset - size)

    @staticmethod
    def _rest_of(part: Remote, offset: int, size: int) -> Iterator[bytes]:
        with part.open(offset) as body:
            if body.total not in (None, size):
                raise wrong_size(part, body.total, size)
            done = body.start
            for chunk in body.chunks:
                if done + len(chunk) > size:
                    raise too_long(part, size)
                yield chunk[max(0, offset - done) :]  # A server that can't resume starts at 0.
                done += len(chunk)
        if done < size:
            raise TransientError(f"The download of {part.address} was cut.", web.CHECK_NETWORK)
