"""Talks to this user's running servers, each on a socket in a folder that only this user can enter.

A request is one line of JSON, and so is its reply.
"""

import hashlib
import json
import logging
import os
import select
import socket
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from veizik import __version__
from veizik.site.home import Home
from veizik_base.errors import MachineError, VeizikError

_LOG = logging.getLogger(__name__)
FORMAT = 1
_ERRORS = {kind.__name__: kind for kind in VeizikError.__subclasses__()}
_TIMEOUT_SECONDS, QUICK_SECONDS = 10, 2


class Connection:
    """A connection to one server."""

    def __init__(self, channel: socket.socket, pid: int) -> None:
        self._channel, self.pid = channel, pid

    def ask(
        self,
        request: Mapping[str, object],
        timeout: float | None = _TIMEOUT_SECONDS,
        keep_waiting: Callable[[], bool] | None = None,
    ) -> dict[str, Any]:
        """Return the reply, or raise the server's error. `keep_waiting` outlasts `timeout`."""
        try:
            self._channel.settimeout(timeout)
            self._channel.sendall(json.dumps({"format": FORMAT, **request}).encode() + b"\n")
            while keep_waiting and not select.select([self._channel], [], [], timeout)[0]:
                if not keep_waiting():
                    raise TimeoutError
            with self._channel.makefile("rb") as lines:
                reply: dict[str, Any] = json.loads(lines.readline())
        except (OSError, ValueError) as cause:
            raise MachineError(
                f"The running `veizik serve` (process {self.pid}) did not answer.",
                "It may be loading its model, so try again. If it is stuck, end that process.",
            ) from cause
        if "error" in reply:
            raise _ERRORS.get(reply["error"], MachineError)(reply["message"], reply["hint"])
        return reply

    def wait_until_closed(self) -> None:
        self._channel.settimeout(None)
        with suppress(OSError):
            self._channel.recv(1)

    def close(self) -> None:
        self._channel.close()


def connections(home: Home) -> Iterator[Connection]:
    """Connect to each of this user's servers on this machine. The caller closes each connection."""
    try:
        with private_folder(home) as folder:
            for path in sorted(folder.glob(f"{machine_prefix()}*.sock")):
                if connection := _connect(path):
                    yield connection
    except OSError as cause:
        _LOG.debug("No server can be reached through %s: %s", servers_folder(home), cause)


def any_server(home: Home) -> bool:
    for connection in connections(home):
        connection.close()
        return True
    return False


@contextmanager
def hold(
    home: Home, model: str, mode: str | None = None, context: int | None = None
) -> Iterator[dict[str, Any] | None]:
    """Have a server load a model, and keep it and one of its slots until the block ends.

    `context` is the fewest tokens that will do. Yield the engine's socket and its properties, or
    None if no server of this version both answers and loads models on demand.
    """
    for connection in connections(home):
        with closing(connection):
            try:
                status = connection.ask({"do": "status"}, QUICK_SECONDS)
            except VeizikError as error:
                _LOG.debug("A server is passed over: %s", error.message)
                continue
            if (version := status.get("version")) != __version__:
                _LOG.debug("A server is passed over: it is veizik %s.", version)
            elif not status["on_demand"]:
                _LOG.debug("A server is passed over: it was given one model, or is stopping.")
            else:
                request = {"do": "hold", "model": model, "mode": mode, "context": context}
                # A load may take any time, but a server that freezes meanwhile must not hang us.
                yield connection.ask(
                    request, QUICK_SECONDS, partial(_answers, home, connection.pid)
                )
                return
    yield None


def _answers(home: Home, pid: int) -> bool:
    for connection in connections(home):
        with closing(connection), suppress(VeizikError):
            if connection.pid == pid:
                return bool(connection.ask({"do": "status"}))
    return False


def servers_folder(home: Home) -> Path:
    return home.state / "servers"


@contextmanager
def private_folder(home: Home) -> Iterator[Path]:
    """Yield a path to the sockets' folder that is short enough for a socket's address.

    Raise OSError if the folder is missing, is another user's, or is open to others.
    """
    descriptor = os.open(servers_folder(home), os.O_RDONLY | os.O_DIRECTORY)
    try:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise PermissionError(0, "it is not private to this user")
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def machine_prefix() -> str:
    """Return how the names of this machine's sockets start, since machines can share a home."""
    return f"{hashlib.sha256(os.fsencode(os.uname().nodename)).hexdigest()[:8]}-"


def peer(channel: socket.socket) -> tuple[int, int]:
    """Return the process id and the user id at the other end of a Unix socket."""
    layout = struct.Struct("iII")
    pid, user, _ = layout.unpack(
        channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    )
    return pid, user


def _connect(path: Path) -> Connection | None:
    channel = socket.socket(socket.AF_UNIX)
    channel.settimeout(_TIMEOUT_SECONDS)
    if not channel.connect_ex(str(path)):
        pid, user = peer(channel)
        if user == os.geteuid():
            return Connection(channel, pid)
    _LOG.debug("No server of this user listens on %s.", path.name)
    channel.close()
    return None
