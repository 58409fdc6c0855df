"""Makes the endpoints by which this account's processes talk, and says who is at the other end."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from veizik_base.platform.accounts import account_id, is_private


def local_socket() -> socket.socket:
    """Return a stream socket whose address is a path."""
    return socket.socket(socket.AF_UNIX)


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
