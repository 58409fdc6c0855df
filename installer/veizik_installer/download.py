"""Fetches files from the web or a folder, and never takes more bytes than were expected."""

import hashlib
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import BinaryIO, Protocol

import requests

from veizik_base import disk, https, pace
from veizik_base.errors import IntegrityError, UnavailableError, explaining
from veizik_base.hints import ask_vendor
from veizik_base.report import SILENT, Reporter
from veizik_installer import web
from veizik_installer.web import Client, TransientError
from veizik_manifests.digests import Digester, Digests

_LOG = logging.getLogger(__name__)
TELL_PUBLISHER = ask_vendor(
    "Nothing was installed. Try again or use another mirror; if it persists, tell the publisher."
)
_CHUNK_BYTES = 256 << 10


class MissingError(UnavailableError):
    """The source can be reached, but it has no such file."""


class StatusError(UnavailableError):
    """A server refused a request for a file."""

    status: int
    headers: Mapping[str, str]


class _MissingOnServerError(StatusError, MissingError):
    pass


@dataclass(frozen=True)
class Body:
    start: int  # the offset that was asked for, or 0 if it was not honoured
    total: int | None  # the whole file's length, if the source says
    chunks: Iterator[bytes]


class Remote(Protocol):
    @property
    def address(self) -> str:
        """Where the file is. It holds no secret, so messages may show it."""

    def open(self, offset: int) -> AbstractContextManager[Body]: ...


@dataclass(frozen=True)
class LocalFile:
    path: Path

    @property
    def address(self) -> str:
        return str(self.path)

    @contextmanager
    def open(self, offset: int) -> Iterator[Body]:
        with self._reading():
            if not self.path.is_file():
                raise MissingError(f"{self.path} is missing.", "Copy the whole release again.")
            total, file = self.path.stat().st_size, self.path.open("rb", buffering=0)
        with file:
            yield Body(file.seek(offset), total, self._chunks(file))

    def _chunks(self, file: BinaryIO) -> Iterator[bytes]:
        with self._reading():
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with explaining(f"read {self.path}", "Check its permissions.", UnavailableError):
            yield


@dataclass(frozen=True)
class WebFile:
    client: Client
    address: str
    token: str = field(default="", repr=False)
    headers: Mapping[str, str] = field(default_factory=dict)
    secret_query: str = field(default="", repr=False)  # a signature, which `address` leaves out

    @contextmanager
    def open(self, offset: int) -> Iterator[Body]:
        headers = {**self.headers, **({"Range": f"bytes={offset}-"} if offset else {})}
        with self.client.send(
            "GET", self.address, token=self.token, headers=headers, secret_query=self.secret_query
        ) as response:
            status, given = response.status_code, response.headers
            # The length and range of a compressed answer say nothing about the file.
            chunks, plain = self._chunks(response), not https.is_compressed(response)
            if status == 200 and not offset:
                length = re.fullmatch(r"[0-9]{1,18}", given.get("Content-Length", ""))
                self._refuse_web_page(response, first := next(chunks, b""))
                chunks = chain([first], chunks)
                yield Body(0, int(length[0]) if length and plain else None, chunks)
                return
            if not offset or status not in (200, 206, 416):
                raise self._status_error(response)
            part = rf"bytes {offset}-[0-9]+/(?:([0-9]{{1,18}})|\*)"
            found = re.fullmatch(part, given.get("Content-Range", ""))
            if status == 206 and plain and found:
                yield Body(offset, int(found[1]) if found[1] else None, chunks)
                return
        # A 200 for a range may hold the whole file, only its rest, or an error's text.
        with self.open(0) as body:
            yield body

    def _chunks(self, response: requests.Response) -> Iterator[bytes]:
        try:
            yield from https.chunks(response)
        except https.RequestError as error:
            raise web.network_error(error, f"The download of {self.address} was cut") from error

    def _refuse_web_page(self, response: requests.Response, start: bytes) -> None:
        """Keep a sign-in page from being reported as a file that someone has changed."""
        labelled = response.headers.get("Content-Type", "").lower().startswith("text/html")
        if labelled and start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise UnavailableError(
                f"{self.address} answered with a web page, not the file.",
                "Check the address. A proxy, a mirror or the network may want you to sign in.",
            )

    def _status_error(self, response: requests.Response) -> StatusError:
        status, route = response.status_code, self.client.route(self.address)
        # Object stores answer 403 for a name that they don't hold. A proxy can answer for a
        # server only over plain HTTP.
        by_proxy = status == 407 or (status == 403 and route and self.address.startswith("http:"))
        kind = _MissingOnServerError if status in (403, 404) and not by_proxy else StatusError
        error = kind(
            f"{self.address} answered HTTP {status}{route if by_proxy else ''}.",
            web.CHECK_NETWORK if by_proxy else "Check the source and your access to it.",
        )
        error.status, error.headers = status, response.headers
        return error


def read(remote: Remote, limit: int) -> bytes:
    """Return the contents of a small file. Raises IntegrityError if it is over `limit` bytes."""
    return web.retrying(lambda: read_once(remote, limit))


def read_once(remote: Remote, limit: int) -> bytes:
    """Do as `read` does, with no second try."""
    data, deadline = bytearray(), time.monotonic() + https.BODY_TIMEOUT_SECONDS
    with remote.open(0) as body:
        for chunk in body.chunks:
            data += chunk
            if len(data) > limit:
                raise too_long(remote, limit)
            if time.monotonic() > deadline:
                raise UnavailableError(f"{remote.address} is too slow.", web.CHECK_NETWORK)
    return bytes(data)


def sha256_of(remote: Remote) -> str:
    hasher = hashlib.sha256()
    with remote.open(0) as body:
        for chunk in body.chunks:
            hasher.update(chunk)
    return hasher.hexdigest()


def download(
    remote: Remote, path: Path, size: int, sha256: str, reporter: Reporter = SILENT, label: str = ""
) -> Digests:
    """Download a file to `path`, which appears only once it has that size and digest.

    Until then the bytes are in a partial file, from which a later call resumes. That file or the
    server's ranges may be bad, so a wrong digest gets one more try from the start, with no ranges.
    IntegrityError is raised only for what one connection gave from the first byte. The digests are
    returned so that the caller need not read the file again for its BLAKE3.
    """
    partial = partial_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    disk.require_space(path.parent, size - disk.size_of(partial))
    try:
        with (
            disk.needing(path.parent, size),
            reporter.task(label or f"Downloading {path.name}", size) as progress,
        ):
            wrong = ""  # the digest of a download that came in one piece
            for ranges in (True, False):
                with partial.open("a+b") as file:
                    transfer = _Transfer(remote, file, size, progress, ranges=ranges)
                    found = transfer.finish(reporter)
                if found.sha256 == sha256:
                    partial.replace(path)
                    return found
                _LOG.debug("Discarded %s, whose SHA-256 is %s.", partial.name, found.sha256)
                partial.unlink()
                wrong = wrong if transfer.resumed else found.sha256
        if not wrong:
            raise UnavailableError(
                f"The download of {remote.address} was cut, and its pieces don't make the file.",
                "Try again, or use another mirror.",
            )
        raise IntegrityError(
            f"{remote.address} does not have the digest that was signed for it.\n"
            f"  expected SHA-256 {sha256}\n  received SHA-256 {wrong}",
            TELL_PUBLISHER,
        )
    except (IntegrityError, disk.FullError):
        partial.unlink(missing_ok=True)
        raise


def partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


class _Transfer:
    """Fills an open file to `size` bytes, and reconnects for as long as that makes progress."""

    def __init__(
        self,
        remote: Remote,
        file: BinaryIO,
        size: int,
        progress: Callable[[int], None],
        *,
        ranges: bool,
    ) -> None:
        self._remote, self._file, self._size, self._progress = remote, file, size, progress
        self._hasher, self._done, self._ranges = Digester(), 0, ranges
        self.resumed = False  # whether the bytes came from more than one answer

    def finish(self, reporter: Reporter) -> Digests:
        """Fetch the bytes that the file lacks, and return the digests of the whole."""
        self._read_file()
        self.resumed = self._done > 0
        if self._done < self._size:
            web.retrying(
                self._continue,
                tries=len(web.PAUSES) + 1,
                # A few bytes on each connection would never finish, so they are no progress.
                progress=lambda: self._done // pace.MIN_BYTES,
                reporter=reporter,
            )
        return self._hasher.result()

    def _continue(self) -> None:
        if (held := self._done) == self._size:  # The connection was cut after the last byte.
            return
        self.resumed = held > 0
        try:
            self._append()
        except IntegrityError as error:
            if not held:
                raise
            # The length of an answer to a resumed download says nothing about the file.
            self._ranges = False
            if self._done > held:
                self._file.truncate(held)
                self._read_file()
            raise TransientError(
                f"{self._remote.address} did not answer with the rest of the file.",
                "Try again later, or use another mirror.",
            ) from error
        if self._done < self._size:
            raise TransientError(
                f"The download of {self._remote.address} was cut.", web.CHECK_NETWORK
            )

    def _append(self) -> None:
        with self._remote.open(self._done if self._ranges else 0) as body:
            if body.total not in (None, self._size):
                raise wrong_size(self._remote, body.total, self._size)
            _LOG.debug("Fetching %s from byte %d.", self._remote.address, body.start)
            position = body.start
            for chunk in body.chunks:
                # If the server can't resume, the bytes that are here stay, in case of another cut.
                new, position = chunk[self._done - position :], position + len(chunk)
                if position > self._size:
                    raise too_long(self._remote, self._size)
                self._file.write(new)
                self._advance(new)

    def _read_file(self) -> None:
        self._hasher, self._done = Digester(), 0
        self._file.seek(0)
        while chunk := self._file.read(_CHUNK_BYTES):
            self._advance(chunk)

    def _advance(self, chunk: bytes) -> None:
        self._hasher.update(chunk)
        self._done += len(chunk)
        self._progress(self._done)


def wrong_size(remote: Remote, found: int | None, size: int) -> IntegrityError:
    return IntegrityError(
        f"{remote.address} has {found:,} bytes, not the {size:,} that were signed for it.",
        TELL_PUBLISHER,
    )


def too_long(remote: Remote, limit: int) -> IntegrityError:
    return IntegrityError(
        f"{remote.address} is longer than the {limit:,} bytes that it may have.", TELL_PUBLISHER
    )
