"""Sends requests to the engine's socket, and blocks until it answers."""

import socket
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from veizik.engine.protocol import EngineError, Response, request
from veizik_base.errors import MachineError, UsageError
from veizik_base.platform.sockets import connect, key_for
from veizik_base.schema import Schema


class Process(Protocol):
    def failure(self, doing: str) -> MachineError:
        """Return the error that explains why the engine did not answer."""


class LoadedEngine(Schema, frozen=True):
    """Describes a running engine to its client, which may be in another process."""

    socket: str
    model: str
    mode: str
    context: int
    placement: str
    vision: bool
    weights_sha256: str
    weights_type: str
    engine_sha256: str
    adapter_sha256: str = ""
    template_sha256: str = ""


class Client:
    """Raises UsageError if the engine rejects a request, and MachineError for any other failure."""

    def __init__(self, address: Path, process: Process, timeout: float | None = None) -> None:
        self.socket, self._process, self._timeout = address, process, timeout

    def call(self, path: str, body: Mapping[str, object] | None = None) -> Any:
        """POST `body`, or GET with none, and return the JSON answer."""
        with self._request(path, body) as (channel, response):
            while not response.complete:
                response.feed(_receive(channel))
            return response.whole()

    def stream(self, path: str, body: Mapping[str, object]) -> Generator[Any, None, None]:
        """Yield each event of a streamed answer. Closing the iterator cancels the request."""
        with self._request(path, {**body, "stream": True}) as (channel, response):
            while not response.answered:
                response.feed(_receive(channel))
                yield from filter(None, response.events())

    @contextmanager
    def _request(self, path: str, body: object) -> Iterator[tuple[socket.socket, Response]]:
        try:
            with connect(self.socket, self._timeout) as channel, closing(Response()) as response:
                channel.sendall(request(path, body, key_for(self.socket)))
                yield channel, response
        except OSError as cause:
            raise self._process.failure("answering") from cause
        except EngineError as cause:
            if cause.fault in ("rejected", "too_long"):
                message = f"The engine refused the request: {cause.reason}"
                raise UsageError(message, "Change the request and try again.") from cause
            hint = "Try again; `veizik doctor` checks this machine."
            raise MachineError(f"The engine failed: {cause.reason}", hint) from cause


def _receive(channel: socket.socket) -> bytes:
    if not (data := channel.recv(1 << 16)):
        raise ConnectionError("the engine closed the connection")
    return data
