"""Gives uvicorn deadlines for receiving a request and for sending a reply, which it lacks.

Without them, a client that sends half a request, or stops reading, holds its connection for ever.
"""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_HEADER_TIMEOUT_SECONDS = 15
_BODY_TIMEOUT_SECONDS = 90  # An application may answer a slow body sooner, with its own error.
_UNREAD_TIMEOUT_SECONDS = 60


class DeadlineProtocol(HttpToolsProtocol):
    """Closes a connection whose client stops sending or reading. An answer may take any time."""

    _cut_off: asyncio.TimerHandle | None = None
    _unread: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_after(_HEADER_TIMEOUT_SECONDS)

    def data_received(self, data: bytes) -> None:
        # Any byte after an answer stops uvicorn's keep-alive timer, so this one takes over.
        if self._cut_off is None and self.cycle and self.cycle.response_complete:
            self._close_after(_HEADER_TIMEOUT_SECONDS)
        super().data_received(data)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        # A request that waits behind another is not being read, so its body can't be late.
        self._close_after(None if self.pipeline else _BODY_TIMEOUT_SECONDS)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        # uvicorn has no timer left for a request that it answered before the body had come.
        answered = self.cycle and self.cycle.response_complete
        self._close_after(self.timeout_keep_alive if answered else None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._close_after(None)
        self._stop_watching_reads()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._require_reads(None)

    def resume_writing(self) -> None:
        self._stop_watching_reads()
        super().resume_writing()

    def _require_reads(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()  # `close` would wait for the client to read.
        else:
            self._unread = self.loop.call_later(
                _UNREAD_TIMEOUT_SECONDS, self._require_reads, unsent
            )

    def _stop_watching_reads(self) -> None:
        if self._unread:
            self._unread.cancel()

    def _close_after(self, seconds: float | None) -> None:
        if self._cut_off:
            self._cut_off.cancel()
        close = self.transport.close
        self._cut_off = None if seconds is None else self.loop.call_later(seconds, close)
