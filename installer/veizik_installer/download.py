"""Fetches files from the web or a folder, and never takes more bytes than were expected."""

import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import requests

from veizik_base import disk, https
from veizik_base.errors import IntegrityError, UnavailableError, explaining
from veizik_base.platform.files import move
from veizik_base.report import SILENT, Reporter
from veizik_installer import web
from veizik_installer.partial import PartialFile, bytes_held, discard, partial_path, record_path
from veizik_installer.remote import TELL_PUBLISHER, Body, Remote, too_long
from veizik_installer.reuse import Reusable
from veizik_installer.transfer import Transfer
from veizik_installer.web import Client, TransientError
from veizik_manifests.digests import Digests

_LOG = logging.getLogger(__name__)
# Stores differ in how they refuse an address that has expired.
EXPIRED_STATUSES = (400, 401, 403, 410, 618)
Send = Callable[..., requests.Response]  # `Client.send`, with all but its headers given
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
class LocalFile:
    path: Path

    @property
    def address(self) -> str:
        return str(self.path)

    @contextmanager
    def open(self, offset: int, end: int | None = None) -> Iterator[Body]:
        with self._reading():
            if not self.path.is_file():
                raise MissingError(f"{self.path} is missing.", "Copy the whole release again.")
            total, file = self.path.stat().st_size, self.path.open("rb", buffering=0)
        with file:
            yield Body(file.seek(offset), total, self._chunks(file), local=True)

    def _chunks(self, file: BinaryIO) -> Iterator[bytes]:
        with self._reading():
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with explaining(f"read {self.path}", "Check its permissions.", UnavailableError):
            yield


class WebFile:
    """A file on a server. Its connections share the address that the first was redirected to."""

    def __init__(
        self,
        client: Client,
        address: str,
        token: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.client, self.address, self._token, self._headers = client, address, token, headers
        self._direct: Send | None = None
        self._locating = threading.Lock()

    @contextmanager
    def open(self, offset: int, end: int | None = None) -> Iterator[Body]:
        wanted = {"Range": f"bytes={offset}-{end - 1 if end else ''}"} if offset or end else {}
        with self._send({**(self._headers or {}), **wanted}) as response:
            status, given = response.status_code, response.headers
            # The length and range of a compressed answer say nothing about the file.
            chunks, plain = self._chunks(response), not https.is_compressed(response)
            length = re.fullmatch(r"[0-9]{1,18}", given.get("Content-Length", ""))
            total = int(length[0]) if length and plain else None
            if status == 200 and not offset and (not end or (total or 0) > end):
                self._refuse_web_page(response, first := next(chunks, b""))
                yield Body(0, total, chain([first], chunks))
                return
            if not wanted or (offset and status not in (200, 206, 416)):
                raise self._status_error(response)
            part = rf"bytes {offset}-([0-9]{{1,18}})/(?:([0-9]{{1,18}})|\*)"
            found = re.fullmatch(part, given.get("Content-Range", ""))
            if status == 206 and plain and found:
                stop = int(found[1]) + 1 if end and offset <= int(found[1]) < end else None
                yield Body(offset, int(found[2]) if found[2] else None, chunks, stop)
                return
        # A 200 for a range may hold the whole file, only its rest, or an error's text. Some servers
        # take only a range that has no end.
        with self.open(offset if end else 0) as body:
            yield body

    def _locate(self) -> Send:
        return partial(self.client.send, "GET", self.address, token=self._token)

    def _send(self, headers: Mapping[str, str]) -> requests.Response:
        """Use the shared address. Once it has expired, one connection asks for the next."""
        if known := self._direct:
            try:
                if (response := known(headers=headers)).status_code not in EXPIRED_STATUSES:
                    return response
                response.close()
            except TransientError as error:
                if error.status not in EXPIRED_STATUSES or error.wait:
                    raise
        with self._locating:
            if not (send := self._direct) or send is known:
                response = (send := self._locate())(headers=headers)
                self._direct = partial(send, redirected_to=response.url)
                return response
        return send(headers=headers)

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

    def _status_error(self, response: requests.Response) -> UnavailableError:
        status, route = response.status_code, self.client.route(response.url)
        # Object stores answer 403 for a name that they don't hold. A proxy can answer for a
        # server only over plain HTTP.
        by_proxy = status == 407 or (status == 403 and route and response.url.startswith("http:"))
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
    remote: Remote,
    path: Path,
    size: int,
    sha256: str,
    reporter: Reporter = SILENT,
    label: str = "",
    *,
    reusable: Reusable | None = None,
) -> Digests:
    """Download a file to `path`, which appears only once it has that size and digest.

    Until then the bytes are in a partial file, from which a later call resumes. That file or the
    server's ranges may be bad, so a wrong digest gets one more try from the start, with no ranges.
    IntegrityError is raised only for what one connection gave from the first byte. The digests are
    returned so that the caller need not read the file again for its BLAKE3.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    disk.require_space(path.parent, size - bytes_held(path))
    try:
        with (
            disk.needing(path.parent, size),
            reporter.task(label or f"Downloading {path.name}", size) as progress,
        ):
            wrong = ""  # the digest of a download that came in one piece
            for ranges, known in ((True, reusable), (False, None)):
                with PartialFile.open(path, size) as file:
                    transfer = Transfer(remote, file, known, progress, ranges=ranges)
                    found = transfer.finish(reporter)
                if found.sha256 == sha256:
                    record_path(path).unlink()
                    move(partial_path(path), path)
                    return found
                _LOG.debug("Discarded a download of %s with SHA-256 %s.", path.name, found.sha256)
                discard(path)
                wrong = found.sha256 if transfer.in_one_answer else wrong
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
        discard(path)
        raise
