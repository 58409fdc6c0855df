"""Talks to this user's running servers, each on a socket in a folder that only this user can enter.

A request is one line of JSON, and so is its reply.
"""

import hashlib
import json
import logging
import os
import select
import socket
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

from veizik import __version__
from veizik.engine.client import LoadedEngine
from veizik.engine.progress import Phase, Progress
from veizik.site import Site
from veizik_base.errors import IntegrityError, MachineError
from veizik_base.platform.machine import host_name
from veizik_base.platform.sockets import connect, own_peer, private_folder
from veizik_base.schema import JsonReader, Schema

_LOG = logging.getLogger(__name__)
_TIMEOUT_SECONDS, QUICK_SECONDS = 10, 2
_READER = JsonReader("The server's reply")
_Reply = TypeVar("_Reply", bound=Schema)


class Request(Schema, tag_field="do", kw_only=True, frozen=True):
    format: Literal[1] = 1


class GetStatus(Request, tag="status", frozen=True):
    """Its reply is a `Status`."""


class Stop(Request, tag="stop", frozen=True):
    """Unload a model, or with none stop the server. Its reply is a `Stopped`."""

    model: str | None = None


class Hold(Request, tag="hold", frozen=True):
    """Keep a model and a slot until the connection closes. Its reply is a `LoadedEngine`."""

    model: str
    mode: str | None = None
    context: int | None = None  # the fewest tokens that will do


class CheckWeights(Request, tag="check", frozen=True):
    """Follows a `Hold` on its connection. Its reply is a `WeightsChange`."""


class WeightsChange(Schema, frozen=True):
    message: str  # empty if the held model's weights are still as they were checked
    hint: str


class Begin(Request, tag="begin", frozen=True):
    """Follows a `Hold`, and has a slot made ready for a prompt. Its reply is a `ReadySlot`."""

    text: str  # from `prompt_text`
    on_disk: bool  # whether its state may be restored from the disk, and saved there


class ReadySlot(Schema, frozen=True):
    number: int  # the `id_slot` that the answer must name


class Report(Request, tag="report", frozen=True):
    """Follows a `Begin`, and has no reply."""

    progress: Progress


class LoadedModel(Schema, frozen=True):
    """The field names are the keys of `ps --json`. The defaults are for a model that is loading."""

    model: str
    devices: tuple[str, ...] = ()
    memory_bytes: int = 0
    idle_seconds: int = 0
    mode: str = ""
    context: int = 0
    slots: int = 0
    requests: int = 0
    phase: Phase = "idle"
    loading_seconds: int = 0
    answers: tuple[Progress, ...] = ()


class Status(Schema, frozen=True):
    version: str
    url: str
    on_demand: bool  # It loads any model that it is asked to hold.
    open: int
    models: list[LoadedModel]


class Stopped(Schema, frozen=True):
    server: bool
    model: str | None = None


class Refusal(Schema, frozen=True):
    error: str = ""


def as_line(message: Schema) -> bytes:
    return json.dumps(message.to_json()).encode() + b"\n"


class Connection:
    """A connection to one server."""

    def __init__(self, channel: socket.socket, pid: int) -> None:
        self._channel, self.pid = channel, pid

    def ask(
        self,
        request: Request,
        kind: type[_Reply],
        timeout: float | None,
        keep_waiting: Callable[[], bool] | None = None,
    ) -> _Reply:
        """Return the reply, or raise MachineError. `keep_waiting` outlasts `timeout`."""
        try:
            self._channel.settimeout(timeout)
            self._channel.sendall(as_line(request))
            while keep_waiting and not select.select([self._channel], [], [], timeout)[0]:
                if not keep_waiting():
                    raise TimeoutError
            with self._channel.makefile("rb") as lines:
                line = lines.readline()
            if error := _READER.parse(line, Refusal).error:
                raise MachineError(error)
            return _READER.parse(line, kind)
        except (OSError, IntegrityError) as cause:
            raise MachineError(
                f"The running `veizik serve` (process {self.pid}) did not answer.",
                "It may be loading its model, so try again. If it is stuck, end that process.",
            ) from cause

    def tell(self, request: Request) -> None:
        with suppress(OSError):
            self._channel.sendall(as_line(request))

    def status(self, timeout: float = _TIMEOUT_SECONDS) -> Status:
        return self.ask(GetStatus(), Status, timeout)

    def wait_until_closed(self) -> None:
        self._channel.settimeout(None)
        with suppress(OSError):
            self._channel.recv(1)


def connections(site: Site) -> Generator[Connection, None, None]:
    """Connect to each of this user's servers on this machine, until the next is asked for."""
    try:
        with private_folder(servers_folder(site)) as folder:
            for path in sorted(folder.glob(f"{machine_prefix()}*.sock")):
                with suppress(OSError), connect(path, _TIMEOUT_SECONDS) as channel:
                    if (pid := own_peer(channel)) is not None:
                        yield Connection(channel, pid)
                        continue
                _LOG.debug("No server of this user listens on %s.", path.name)
    except OSError as cause:
        _LOG.debug("No server can be reached through %s: %s", servers_folder(site), cause)


@contextmanager
def hold(site: Site, request: Hold) -> Iterator[tuple[LoadedEngine, Connection]]:
    """Have a server load a model, and keep it and one of its slots until the block ends.

    Raise MachineError unless a server of this version answers and loads the model.
    """
    with closing(connections(site)) as servers:
        for connection in servers:
            try:
                status = connection.status(QUICK_SECONDS)
            except MachineError as error:
                _LOG.debug("A server is passed over: %s", error.message)
                continue
            if status.version != __version__:
                _LOG.debug("A server is passed over: it is veizik %s.", status.version)
            elif status.on_demand:
                # A load may take any time, but a server that freezes meanwhile must not hang us.
                answers = partial(_answers, site, connection.pid)
                yield connection.ask(request, LoadedEngine, QUICK_SECONDS, answers), connection
                return
    raise MachineError("none loads models on demand.")


def _answers(site: Site, pid: int) -> bool:
    with suppress(MachineError):
        return any(each.status() for each in connections(site) if each.pid == pid)
    return False


def servers_folder(site: Site) -> Path:
    return site.state / "servers"


def machine_prefix() -> str:
    """Return how the names of this machine's sockets start, since machines can share a home."""
    return f"{hashlib.sha256(os.fsencode(host_name())).hexdigest()[:8]}-"
