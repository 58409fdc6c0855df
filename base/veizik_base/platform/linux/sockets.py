"""Makes the endpoints by which this account's processes talk, and says who is at the other end."""

import os
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veizik_base.platform.linux.accounts import account_id, is_private

if TYPE_CHECKING:
    import asyncio

# From linux/netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_DIAG_REQUEST = struct.Struct("=IHH8x BB2xI 2s2s16s16s4xq")
_DIAG_REPLY = struct.Struct("=4xH10x xB2x48x 12xII")  # its type, and the state, account and inode
_LISTENING = 10
_End = tuple[bytes, int]  # an address of 4 or 16 bytes, and a port


class EngineSocket:
    """Has llama-server listen at `address`, which is in a private folder."""

    def __init__(self, address: Path) -> None:
        self.flags = ("--host", str(address))
        self.variables: dict[str, str] = {}

    def is_open_after(self, line: str, pid: int) -> bool:
        """Return whether this line of the log means that the engine takes requests."""
        return line.endswith("model loaded")


def key_for(address: Path) -> str:
    """Return the key that a request to an engine needs. A private folder makes one needless."""
    return ""


def listen(address: Path, key: str = "") -> socket.socket:
    """Return a listening socket. `key_for` will give `key`, on a system that needs one."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        # It gets its name once it listens, or another process might take it for abandoned.
        listener.bind(str(address.with_suffix(".new")))
        listener.listen(128)
        address.with_suffix(".new").rename(address)
    except OSError:
        listener.close()
        raise
    return listener


def connect(address: Path, timeout: float | None) -> socket.socket:
    """Raise ConnectionRefusedError if the listener has gone, and OSError for any other failure."""
    channel = socket.socket(socket.AF_UNIX)
    try:
        channel.settimeout(timeout)
        channel.connect(str(address))
    except OSError:
        channel.close()
        raise
    return channel


async def connect_protocol(
    loop: "asyncio.AbstractEventLoop", protocol: Callable[[], "asyncio.Protocol"], address: Path
) -> "asyncio.Transport":
    return (await loop.create_unix_connection(protocol, str(address)))[0]


def new_event_loop() -> "asyncio.AbstractEventLoop":
    import uvloop

    return uvloop.new_event_loop()


@contextmanager
def private_folder(folder: Path) -> Iterator[Path]:
    """Yield a path to `folder` that is short enough for a socket's address.

    Raise OSError if the folder is missing, is another account's, or is open to others.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not is_private(os.fstat(descriptor)):
            raise PermissionError(0, "it is not private to this user")
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def own_peer(channel: socket.socket) -> int | None:
    """Return the id of the process at the other end, or None if it is another account's."""
    layout = struct.Struct("iII")
    pid, account, _ = layout.unpack(
        channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    )
    return int(pid) if account == account_id() else None


def peer_account(own: tuple[Any, ...], peer: tuple[Any, ...]) -> int | None:
    """Return the account at the other end of a TCP connection, given both ends' addresses.

    Return None if that end is not an open socket on this machine.
    """
    source, target = _end(peer), _end(own)
    state, account, inode = _ask_kernel(source, target) or _search_tables(source, target)
    # A closed socket has no inode and passes for root's. A listener is the kernel's second choice.
    return account if inode and state != _LISTENING else None


def _end(address: tuple[Any, ...]) -> _End:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    return socket.inet_pton(family, address[0].partition("%")[0]), address[1]


def _ask_kernel(source: _End, target: _End) -> tuple[int, int, int] | None:
    """Look up one socket, in a time that does not depend on how many there are."""
    family = socket.AF_INET6 if len(source[0]) == 16 else socket.AF_INET
    request = _DIAG_REQUEST.pack(
        *(_DIAG_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
        *(family, socket.IPPROTO_TCP, 0xFFFFFFFF),  # in any state
        *(source[1].to_bytes(2), target[1].to_bytes(2), source[0], target[0], -1),  # any cookie
    )
    with (
        suppress(OSError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(request)
        kind, state, account, inode = _DIAG_REPLY.unpack_from(
            kernel.recv(4096, socket.MSG_DONTWAIT)
        )
        if kind == _SOCK_DIAG_BY_FAMILY:
            return state, account, inode
    return None


def _search_tables(source: _End, target: _End) -> tuple[int, int, int]:
    """Read through every socket, for a kernel or a sandbox that has no sock_diag."""

    def written(address: bytes) -> str:
        return "".join(f"{word:08X}" for word in memoryview(address).cast("I"))

    mapped = written(bytes(10) + b"\xff\xff")  # how an IPv6 socket begins an IPv4 address
    wanted = [f"{written(host).removeprefix(mapped)}:{port:04X}" for host, port in (source, target)]
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(OSError), Path(table).open() as lines:
            for row in map(str.split, lines):
                if [end.removeprefix(mapped) for end in row[1:3]] == wanted:
                    return int(row[3], 16), int(row[7]), int(row[9])
    return 0, 0, 0
