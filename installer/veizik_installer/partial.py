"""A file that is being downloaded, and the record of which of its bytes have arrived.

A partial file with no record holds the file's first bytes. The record only saves downloading:
whatever it says, the whole file's digest decides.
"""

import json
import os
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from veizik_base import disk
from veizik_base.errors import VeizikError
from veizik_base.platform.files import allow_holes, read_at, sync, write_at
from veizik_base.platform.machine import boot_id
from veizik_base.records import RecordFormat
from veizik_base.schema import Natural, Schema

Span = tuple[int, int]  # a start, and the offset after its last byte
_SECONDS_BETWEEN_SYNCS = 1


class _Record(Schema, frozen=True):
    boot: str = ""
    written: tuple[tuple[Natural, Natural], ...] = ()
    synced: tuple[tuple[Natural, Natural], ...] = ()  # what a power cut can't have taken


def partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial.json")


def discard(path: Path) -> None:
    partial_path(path).unlink(missing_ok=True)
    record_path(path).unlink(missing_ok=True)


def bytes_held(path: Path) -> int:
    """Return how much of `path` a stopped download has left."""
    return _recall(path).size


class Spans:
    """A set of offsets."""

    def __init__(self, *spans: Span) -> None:
        self._edges: list[int] = []  # the start and the end of each run, in order
        for span in spans:
            self.add(*span)

    def __iter__(self) -> Iterator[Span]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self)

    def add(self, start: int, end: int) -> None:
        self._set(start, end, inside=True)

    def remove(self, start: int, end: int) -> None:
        self._set(start, end, inside=False)

    def gaps(self, start: int, end: int) -> list[Span]:
        """Return the runs between two offsets that are not in the set."""
        first, last = bisect_right(self._edges, start), bisect_left(self._edges, end)
        edges = [start, *self._edges[first:last], end][first % 2 :]
        return list(zip(edges[::2], edges[1::2], strict=False)) if start < end else []

    def _set(self, start: int, end: int, *, inside: bool) -> None:
        if start < end:
            first, last = bisect_left(self._edges, start), bisect_right(self._edges, end)
            # An odd place among the edges is within a run.
            new = [edge for edge, place in ((start, first), (end, last)) if place % 2 != inside]
            self._edges[first:last] = new


class PartialFile:
    """Threads may fill it at once. A byte that it holds is never written again unless dropped."""

    def __init__(self, size: int, held: Spans, descriptor: int, record: int) -> None:
        self.size, self._held, self._descriptor, self._record = size, held, descriptor, record
        self._synced, self._lock, self._closed = tuple(held), threading.Lock(), threading.Event()

    @classmethod
    @contextmanager
    def open(cls, path: Path, size: int) -> Iterator["PartialFile"]:
        held = _recall(path)
        with ExitStack() as stack:
            descriptors = []
            for name in (partial_path(path), record_path(path)):
                name.touch()
                descriptors.append(stack.enter_context(name.open("r+b", buffering=0)).fileno())
            allow_holes(descriptors[0])
            if (length := disk.size_of(partial_path(path))) > size:
                held.remove(size, length)
                os.ftruncate(descriptors[0], size)
            file = cls(size, held, *descriptors)
            file.save()
            os.fsync(file._record)  # Without a record, the holes would pass for the file's bytes.
            stack.callback(file._close)
            threading.Thread(target=file._sync, args=(partial_path(path),), daemon=True).start()
            yield file

    @property
    def held(self) -> Spans:
        with self._lock:
            return Spans(*self._held)

    def fill(self, offset: int, data: bytes) -> None:
        with self._lock:
            if self._closed.is_set():  # A connection can outlive its download.
                return
            for start, end in self._held.gaps(offset, offset + len(data)):
                rest = memoryview(data)[start - offset : end - offset]
                while rest:
                    rest = rest[write_at(self._descriptor, rest, end - len(rest)) :]
                self._held.add(start, end)

    def drop(self, start: int, end: int) -> None:
        with self._lock:
            self._held.remove(start, end)

    def read(self, start: int, end: int) -> bytes:
        return read_at(self._descriptor, end - start, start)

    def save(self) -> None:
        """Write the record in place, since replacing it would wait for a disk that is busy."""
        record = _Record(boot_id(), tuple(self.held), self._synced)
        text = json.dumps({"format": 1, **record.to_json()})
        write_at(self._record, text.ljust(os.fstat(self._record).st_size).encode(), 0)

    def _sync(self, path: Path) -> None:
        with suppress(OSError):
            while not self._closed.wait(_SECONDS_BETWEEN_SYNCS):
                held = tuple(self.held)
                sync(path)
                self._synced = held

    def _close(self) -> None:
        with self._lock:
            self._closed.set()
        with suppress(OSError):
            self.save()


def _recall(path: Path) -> Spans:
    length = disk.size_of(partial_path(path))
    if not disk.size_of(record_path(path)):
        return Spans((0, length))
    with suppress(VeizikError):
        if record := RecordFormat(_Record).read(record_path(path)):
            spans = record.written if record.boot == boot_id() else record.synced
            return Spans(*((start, min(end, length)) for start, end in spans))
    return Spans()
