"""Connects this account's processes over loopback, since Python has no Unix sockets on Windows.

An address is a file in a private folder, which holds the listener's port, process id and key.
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

from veizik_base.platform.files import replacing
from veizik_base.platform.windows.accounts import Account, account_id, account_of, is_private

if TYPE_CHECKING:
    import asyncio


_HOST = "127.0.0.1"
_LISTENING = re.compile(rf"listening on http://{re.escape(_HOST)}:(\d+)$")


class EngineSocket:
    def __init__(self, address: Path) -> None:
        self._address, self._key = address, os.urandom(32).hex()
        self.flags = ("--host", _HOST, "--port", "0")
        self.variables = {"LLAMA_API_KEY": self._key}  # Other accounts can read a command line.

    def is_open_after(self, line: str) -> bool:
        if found := _LISTENING.search(line):
            self._address.write_text(f"{found[1]} {os.getpid()} {self._key}")
        return bool(found)


class _Channel(socket.socket):
    def recv(self, size: int, flags: int = 0, /) -> bytes:
        # Ctrl-C can't cut a wait short.
        while self.gettimeout() is None and not select.select([self], [], [], 0.1)[0]:
            pass
        return super().recv(size, flags)


def key_for(address: Path) -> str:
    return _read(address)[1]


def listen(address: Path, key: str = "") -> socket.socket:
    listener = socket.create_server((_HOST, 0), backlog=128)
    with replacing(address) as partial:
        partial.write_text(f"{listener.getsockname()[1]} {os.getpid()} {key}")
    return listener


def connect(address: Path, timeout: float | None) -> socket.socket:
    port, channel = _read(address)[0], _Channel()
    try:
        channel.settimeout(timeout or None)
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        channel.connect((_HOST, port))
    except OSError:
        channel.close()
        raise
    return channel


async def connect_protocol(
    loop: "asyncio.AbstractEventLoop", protocol: Callable[[], "asyncio.Protocol"], address: Path
) -> "asyncio.Transport":
    return (await loop.create_connection(protocol, _HOST, _read(address)[0]))[0]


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


def _read(address: Path) -> tuple[int, str]:
    port, pid, key = address.read_text().split(" ")
    if not psutil.pid_exists(int(pid)):  # A closed port takes two seconds to refuse.
        raise ConnectionRefusedError(errno.ECONNREFUSED, "Its process has ended")
    return int(port), key
