"""Sends JSON requests to the engine's socket.

It uses a bare parser, because importing even `http.client` takes a tenth of a warm answer's time.
"""

import json
import socket
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from httptools import HttpParserError, HttpResponseParser

from veizik_base.errors import MachineError, UsageError, VeizikError


class Process(Protocol):
    def failure(self, doing: str) -> MachineError:
        """Return the error that explains why the engine did not answer."""


class Client:
    def __init__(self, address: Path, process: Process, timeout: float | None = None) -> None:
        self._address, self._process, self._timeout = address, process, timeout

    def call(self, path: str, body: Mapping[str, object] | None) -> Any:
        with self._request(path, body) as pieces:
            return _parse(b"".join(pieces))

    def stream(self, path: str, body: Mapping[str, object]) -> Generator[Any, None, None]:
        with self._request(path, {**body, "stream": True}) as pieces:
            event: Any = {}
            unfinished = b""
            for piece in pieces:
                *lines, unfinished = (unfinished + piece).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: [DONE]"):
                        return
                    if line.startswith(b"data: "):
                        event = _parse(line[6:])
                        yield event
            if not event.get("stop"):
                raise ConnectionError("the answer was cut short")

    @contextmanager
    def _request(self, path: str, body: Mapping[str, object] | None) -> Iterator[Iterator[bytes]]:
        data = b"" if body is None else json.dumps(body).encode()
        head = (
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: engine\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        try:
            with socket.socket(socket.AF_UNIX) as channel:
                channel.settimeout(self._timeout)
                channel.connect(str(self._address))
                channel.sendall(head.encode() + data)
                yield _Response().read(channel)
        except (OSError, HttpParserError, ValueError) as cause:
            raise self._process.failure("answering") from cause


class _Response:
    """Collects what the parser finds."""

    def __init__(self) -> None:
        self._body, self._complete = bytearray(), False

    def on_body(self, piece: bytes) -> None:
        self._body += piece

    def on_message_complete(self) -> None:
        self._complete = True

    def read(self, channel: socket.socket) -> Iterator[bytes]:
        """Yield the body as it arrives. Raise the engine's error if the status is not 200."""
        parser = HttpResponseParser(self)
        while not self._complete:
            if not (data := channel.recv(1 << 16)):
                raise ConnectionError("the engine closed the connection")
            parser.feed_data(data)
            if self._body and parser.get_status_code() == 200:
                yield bytes(self._body)
                self._body.clear()
        if parser.get_status_code() != 200:
            _parse(bytes(self._body))
            raise ConnectionError(f"status {parser.get_status_code()}")


def _parse(data: bytes) -> Any:
    value = json.loads(data.decode(errors="replace"))
    if isinstance(value, dict) and "error" in value:
        raise _refusal(value["error"])
    return value


def _refusal(error: Mapping[str, Any]) -> VeizikError:
    message = f"The engine refused the request: {error.get('message')}"
    if error.get("code") == 400:
        return UsageError(message, "Change the request and try again.")
    return MachineError(message, "Try again; `veizik doctor` checks this machine.")
