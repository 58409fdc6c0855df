"""Connects this account's processes over loopback, since Python has no Unix sockets on Windows.

An address is a file in a private folder, which holds the listener's port, process and key.
"""

import errno
import os
import re
import select
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from msgspec import DecodeError, Struct, json

from veizik_base.platform.windows.accounts import Account, account_id, account_of, is_private
from veizik_base.platform.windows.files import move

if TYPE_CHECKING:
    import asyncio


_HOST = "127.0.0.1"
_LISTENING = re.compile(rf"listening on http://{re.escape(_HOST)}:(\d+)$")


class EngineSocket:
    def __init__(self, address: Path) -> None:
        self._address, self._key = address, os.urandom(32).hex()
        self.flags = ("--host", _HOST, "--port", "0")
        self.variables = {"LLAMA_API_KEY": self._key}  # Other accounts can read a command line.

    def is_open_after(self, line: str, pid: int) -> bool:
        if found := _LISTENING.search(line):
            with suppress(psutil.Error):  # It has ended since.
                _write(self._address, int(found[1]), pid, self._key)
        return bool(found)


class _Listener(Struct):
    port: int
    pid: int
    started: float  # tells it from a later process with the same id
    key: str


class _Channel(socket.socket):
    peer: int

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        # Ctrl-C can't cut a wait short.
        while self.gettimeout() is None and not select.select([self], [], [], 0.1)[0]:
            pass
        return super().recv(size, flags)


def key_for(address: Path) -> str:
    return _read(address).key


def listen(address: Path, key: str = "") -> socket.socket:
    listener = socket.create_server((_HOST, 0), backlog=128)
    _write(address, listener.getsockname()[1], os.getpid(), key)
    return listener


def connect(address: Path, timeout: float | None) -> socket.socket:
    listener, channel = _read(address), _Channel()
    channel.peer = listener.pid
    try:
        channel.settimeout(timeout or None)
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        channel.connect((_HOST, listener.port))
    except OSError:
        channel.close()
        raise
    return channel


async def connect_protocol(
    loop: "asyncio.AbstractEventLoop", protocol: Callable[[], "asyncio.Protocol"], address: Path
) -> "asyncio.Transport":
    return (await loop.create_connection(protocol, _HOST, _read(address).port))[0]


def new_event_loop() -> "asyncio.AbstractEventLoop":
    import asyncio

    class Proactor(asyncio.IocpProactor):
        """asyncio closes a listener for good if a client hangs up before it is accepted."""

        def accept(self, listener: socket.socket) -> "asyncio.Future[Any]":
            async def next_client() -> Any:
                while True:
                    try:
                        return await asyncio.IocpProactor.accept(self, listener)
                    except OSError as cause:
                        if cause.winerror not in (64, 1236, 10053, 10054):  # It has hung up.
                            raise

            return loop.create_task(next_client())

    loop = asyncio.ProactorEventLoop(Proactor())
    return loop


@contextmanager
def private_folder(folder: Path) -> Iterator[Path]:
    if not is_private(folder):
        raise PermissionError(0, "it is not private to this user")
    yield folder


def own_peer(channel: socket.socket) -> int | None:
    if isinstance(channel, _Channel):
        return channel.peer
    with suppress(OSError):
        pid = _peer_process(channel.getsockname(), channel.getpeername())
        return pid if pid and account_of(pid) == account_id() else None
    return None


def peer_account(own: tuple[Any, ...], peer: tuple[Any, ...]) -> Account | None:
    with suppress(OSError):  # Another account's process can't even be opened.
        return account_of(pid) if (pid := _peer_process(own, peer)) else None
    return None


def _peer_process(own: tuple[Any, ...], peer: tuple[Any, ...]) -> int | None:
    def plain(*ends: tuple[Any, ...]) -> list[tuple[str, int]]:
        return [(end[0].removeprefix("::ffff:").partition("%")[0], end[1]) for end in ends]

    wanted, table = plain(peer, own), psutil.net_connections("tcp")
    return next((it.pid for it in table if it.raddr and plain(it.laddr, it.raddr) == wanted), None)


def _write(address: Path, port: int, pid: int, key: str) -> None:
    listener = _Listener(port, pid, psutil.Process(pid).create_time(), key)
    address.with_suffix(".new").write_bytes(json.encode(listener))
    move(address.with_suffix(".new"), address)


def _read(address: Path) -> _Listener:
    """Raise ConnectionRefusedError if the listener has ended, since anyone may have its port."""
    with suppress(psutil.Error, DecodeError):
        listener = json.decode(address.read_bytes(), type=_Listener)
        if psutil.Process(listener.pid).create_time() == listener.started:
            return listener
    raise ConnectionRefusedError(errno.ECONNREFUSED, "Its process has ended")
