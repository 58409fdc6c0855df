"""Cuts a large file into parts for a release, and reads such parts as one file."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from veizik_installer import web
from veizik_installer.download import LocalFile
from veizik_installer.model_records import AcceptedModel
from veizik_installer.remote import Body, Remote, require_size, too_long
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
    def open(self, offset: int, end: int | None = None) -> Iterator[Body]:
        with self.file.open(self.start + offset) as body:
            yield Body(offset, self.size, _first_bytes(body.chunks, self.size - offset), local=True)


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
    def open(self, offset: int, end: int | None = None) -> Iterator[Body]:
        """Answer a range only as far as the end of the part that it starts in."""
        parts, before = list(self.parts), 0
        while offset >= before + parts[0][1]:
            before += parts.pop(0)[1]
        (part, size), *later = parts
        with part.open(offset - before, end and min(end - before, size)) as body:
            require_size(part, body, size)
            whole = replace(body, start=before + body.start, total=None)
            if body.end:
                yield replace(whole, end=before + body.end)
                return
            with closing(_to_the_end(body, part, size, later)) as chunks:
                yield replace(whole, chunks=chunks)


def _to_the_end(
    body: Body, part: Remote, size: int, later: Sequence[tuple[Remote, int]]
) -> Generator[bytes, None, None]:
    done = body.start
    for chunk in body.chunks:
        if (done := done + len(chunk)) > size:
            raise too_long(part, size)
        yield chunk
    if done < size:
        raise TransientError(f"The download of {part.address} was cut.", web.CHECK_NETWORK)
    if later:
        with Joined(later).open(0) as rest:
            yield from rest.chunks
