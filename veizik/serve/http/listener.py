"""Opens the server's port, and says who has it if it is taken."""

import errno
import socket
from urllib.parse import urlsplit

from veizik.engine import control
from veizik.serve.http.access import Address
from veizik.site import Site
from veizik_base.errors import MachineError
from veizik_base.platform.open_files import allow_many_open_files

_ANOTHER_PORT = "Choose another with --port; --port 0 takes any that is free."


def listen(site: Site, address: Address, port: int) -> socket.socket:
    allow_many_open_files()  # Each request in the queue holds a connection.
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    both = address.version == 6 and address.is_unspecified and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            (str(address), port), family=family, backlog=2048, dualstack_ipv6=both
        )
    except OSError as cause:
        if cause.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            raise MachineError(
                f"Could not listen on {address}: this machine has no such address.",
                "Give --host one of its addresses, or 0.0.0.0 for all of them.",
            ) from cause
        if cause.errno == errno.EADDRINUSE and (error := _taken_by_own_server(site, port)):
            raise error from cause
        reason = {
            errno.EADDRINUSE: "another program is using it",
            errno.EACCES: "only root may use it",
        }.get(cause.errno or 0, cause.strerror)
        raise MachineError(f"Could not listen on port {port}: {reason}.", _ANOTHER_PORT) from cause


def base_url(address: Address, port: int) -> str:
    """Return the URL by which a client on this machine reaches the server."""
    host = f"[{address}]" if address.version == 6 else str(address)
    return f"http://{'127.0.0.1' if address.is_unspecified else host}:{port}/v1"


def _taken_by_own_server(site: Site, port: int) -> MachineError | None:
    """Return the error to raise if one of this user's servers has the port, or may have it."""
    guess = None
    for connection in control.connections(site):
        try:
            url = connection.status(control.QUICK_SECONDS).url
        except MachineError:
            guess = MachineError(
                f"Could not listen on port {port}: another program is using it, perhaps your "
                f"`veizik serve` (process {connection.pid}), which may still be loading.",
                _ANOTHER_PORT,
            )
            continue
        if urlsplit(url).port == port:
            return MachineError(
                f"veizik is already serving on port {port}, at {url} (process {connection.pid}).",
                "Use that server, stop it with `veizik stop`, or choose another --port.",
            )
    return guess
