"""Fills a partial file over several connections, and hashes it while they run.

Each request has a thread, which only receives and writes. The calling thread hands out ranges in
the file's order, so that its hashing can follow close behind them. While one connection keeps the
hashing busy, more would only take processor time from it.
"""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from veizik_base import pace
from veizik_base.errors import IntegrityError, UnavailableError
from veizik_base.report import Reporter, format_size
from veizik_installer import web
from veizik_installer.partial import PartialFile, Spans
from veizik_installer.remote import Remote, require_size, too_long
from veizik_installer.reuse import Reusable
from veizik_installer.web import TransientError
from veizik_manifests.digests import Digester, Digests
from veizik_manifests.pieces import PieceDigester

_LOG = logging.getLogger(__name__)
_MIN_RANGE_BYTES, _MAX_RANGE_BYTES = 4 << 20, 64 << 20
_HASH_BYTES = 1 << 20
_SECONDS_BETWEEN_SAVES = 0.05
_MOST_IDLE_SECONDS = 0.08  # that the hashing waits, beyond its work, before connections are added
_SILENT_SECONDS = 5  # after which one request among several is given up
_SECONDS_BEFORE_MORE = 10  # after a refusal, before more connections are tried


@dataclass(eq=False)
class _Request:
    start: int
    end: int
    alone: bool  # whether no other has run beside it
    first: bool  # whether it asks for the whole file, of which nothing is held
    position: int = 0
    heard: float = field(default_factory=time.monotonic)
    over: bool = False
    error: Exception | None = None


class Transfer:
    """Without `ranges`, every request is for the whole file."""

    def __init__(
        self,
        remote: Remote,
        file: PartialFile,
        reusable: Reusable | None,
        progress: Callable[[int], None],
        *,
        ranges: bool,
    ) -> None:
        self._remote, self._file, self._size, self._progress = remote, file, file.size, progress
        self._reusable, self._ranges = reusable, ranges
        self._pieces = {piece.start: piece for piece in reusable.pieces} if reusable else {}
        self._fetched_again: set[int] = set()
        self._hasher, self._saved = Digester(), 0.0
        limits = pace.FIND_LIMITS.get()()
        self._throttle = pace.Throttle(limits.rate)
        self._most = self._allowed = limits.useful_connections
        self._more_at = 0.0
        self._takes_ranges = False  # Only a server that has answered one range is asked for more.
        self._idle_seconds, self._one_is_enough = 0.0, False
        self._requests: list[_Request] = []
        self._request_ended = threading.Event()
        self.in_one_answer = not file.held.size

    def finish(self, reporter: Reporter) -> Digests:
        """Get the bytes that the file lacks, and return the digests of the whole."""
        try:
            self._copy_pieces(reporter)
            self._one_is_enough = not self._file.held.size  # Those bytes would hide a slow server.
            web.retrying(
                self._run,
                tries=len(web.PAUSES) + 1,
                # A few bytes on each connection would never finish, so they are no progress.
                progress=lambda: self._file.held.size // pace.MIN_BYTES,
                reporter=reporter,
            )
        finally:
            for request in self._requests:
                request.over = True
        return self._hasher.result()

    def _copy_pieces(self, reporter: Reporter) -> None:
        held = self._file.held
        for piece in self._pieces.values():
            assert self._reusable
            if held.gaps(piece.start, piece.end) and (data := self._reusable.read(piece)):
                self._file.fill(piece.start, data)
                self.in_one_answer = False
                self._report()
        if copied := self._file.held.size - held.size:
            rest = format_size(self._size - held.size - copied)
            reporter.note(f"{format_size(copied)} is on this machine already, and {rest} is not.")

    def _run(self) -> None:
        while self._hasher.size < self._size or self._requests:
            self._request_ended.clear()
            self._collect()
            self._start_requests()
            self._report()
            began = time.monotonic()
            if not (worked := self._hash_more()) and self._requests:
                self._request_ended.wait(_SECONDS_BETWEEN_SAVES)
            seconds = time.monotonic() - began
            self._idle_seconds = max(0, self._idle_seconds + (-seconds if worked else seconds))
            self._one_is_enough &= self._idle_seconds < _MOST_IDLE_SECONDS
        self._progress(self._size)

    def _report(self) -> None:
        if time.monotonic() - self._saved >= _SECONDS_BETWEEN_SAVES:
            self._saved = time.monotonic()
            self._file.save()
            self._progress(self._file.held.size)

    def _hash_more(self) -> bool:
        """Hash what follows the hashed bytes, and return False if it has not arrived."""
        start = self._hasher.size
        piece = self._pieces.get(start)
        end = piece.end if piece else min(start + _HASH_BYTES, self._size)
        if start == end or self._file.held.gaps(start, end):
            return False
        hasher, piece_hasher = self._hasher.copy(), PieceDigester()
        for offset in range(start, end, _HASH_BYTES):
            data = self._file.read(offset, stop := min(offset + _HASH_BYTES, end))
            if len(data) < stop - offset:
                raise UnavailableError("Another program has cut the download short.", "Try again.")
            hasher.update(data)
            if piece:
                piece_hasher.update(data)
        if piece and start not in self._fetched_again and piece_hasher.result() != piece.digest:
            _LOG.debug("The piece at byte %d is wrong, so it is fetched again.", start)
            self._fetched_again.add(start)
            self._file.drop(start, end)
        else:
            self._hasher = hasher
        return True

    def _start_requests(self) -> None:
        if self._allowed < self._most and time.monotonic() > self._more_at:
            self._allowed = min(2 * self._allowed, self._most)
            self._more_at = time.monotonic() + _SECONDS_BEFORE_MORE
        most = self._allowed if self._takes_ranges and not self._one_is_enough else 1
        while len(self._requests) < most:
            taken = Spans(*self._file.held, *((it.start, it.end) for it in self._requests))
            if not (gaps := taken.gaps(0, self._size)):
                return
            # Ranges shrink towards the end, so that the connections finish together.
            share = (self._size - taken.size) // (2 * self._allowed)
            length = min(max(share, _MIN_RANGE_BYTES), _MAX_RANGE_BYTES)
            start, end = gaps[0]
            if self._ranges and end - start >= length + _MIN_RANGE_BYTES:
                end = start + length
            for other in self._requests:
                other.alone = False
            request = _Request(start, end, not self._requests, end - start == self._size)
            self.in_one_answer = request.first
            self._requests.append(request)
            threading.Thread(target=self._receive, args=(request,), daemon=True).start()

    def _collect(self) -> None:
        """Forget the requests that are over. Raise the error of one that ran alone."""
        count, now = len(self._requests), time.monotonic()
        for request in list(self._requests):
            if not request.over and not request.alone and now - request.heard > _SILENT_SECONDS:
                request.over, request.error = True, self._cut()
            if request.over:
                self._requests.remove(request)
                if request.error:
                    self._failed(request, request.error, count)

    def _failed(self, request: _Request, error: Exception, count: int) -> None:
        if self._one_is_enough and self._takes_ranges and self._allowed > 1:
            # It ran alone only to save work, so its failure counts as that of one among several.
            self._one_is_enough, request.alone, count = False, False, self._allowed
        if isinstance(error, IntegrityError) and not request.first:
            # The length of an answer to a range says nothing about the file.
            self._file.drop(request.start, request.position)
            if request.start < self._hasher.size:
                self._hasher = Digester()
            self._ranges = self._ranges and not request.alone
            error = TransientError(
                f"{self._remote.address} did not answer with the rest of the file.",
                "Try again later, or use another mirror.",
            )
        elif isinstance(error, UnavailableError) and not self._file.held.gaps(0, self._size):
            return  # The connection was cut after the last byte.
        if request.alone or not isinstance(error, UnavailableError):
            self._takes_ranges = False
            raise error
        if request.position - request.start < pace.MIN_BYTES:
            self._allowed = max(1, min(self._allowed, count) - 1)
            wait = error.wait if isinstance(error, TransientError) else 0
            self._more_at = time.monotonic() + max(wait, _SECONDS_BEFORE_MORE)
            _LOG.debug("%s Going on with %d connections.", error.message, self._allowed)

    def _receive(self, request: _Request) -> None:
        try:
            self._write_answer(request)
        except Exception as error:
            request.error = error
        request.over = True
        self._request_ended.set()

    def _write_answer(self, request: _Request) -> None:
        to_the_end = request.end == self._size
        asked = (request.start, None if to_the_end else request.end) if self._ranges else (0, None)
        with self._remote.open(*asked) as body:
            require_size(self._remote, body, self._size)
            _LOG.debug("Fetching %s from byte %d.", self._remote.address, body.start)
            if body.end:
                self._takes_ranges = True
            elif body.start < request.start or not to_the_end:
                self._takes_ranges = False
                if not request.alone:
                    raise self._cut()
            # If the server ignores the range, the bytes that are here stay, in case of another cut.
            position, request.end = body.start, body.end or self._size
            for chunk in body.chunks:
                if position + len(chunk) > request.end:
                    raise too_long(self._remote, self._size)
                if request.over:
                    return
                self._file.fill(position, chunk)
                request.position = position = position + len(chunk)
                request.heard = time.monotonic()
                if not body.local:
                    self._throttle.spend(len(chunk))
        if position < request.end:
            raise self._cut()

    def _cut(self) -> TransientError:
        return TransientError(f"The download of {self._remote.address} was cut.", web.CHECK_NETWORK)
