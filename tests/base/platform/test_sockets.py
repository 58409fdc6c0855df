"""Finding the account at the other end of a loopback connection."""

import os
import socket
from contextlib import contextmanager

import pytest

from veizik_base.platform.linux import sockets

OTHER = 54321


@pytest.fixture(params=["_search_tables", "_ask_kernel"], autouse=True)
def without(request, monkeypatch):
    """Each way of looking must do alone."""
    nothing = None if request.param == "_ask_kernel" else (0, 0, 0)
    monkeypatch.setattr(sockets, request.param, lambda *ends: nothing)


@contextmanager
def connected(listen, to, account):
    def family(address):
        return socket.AF_INET6 if ":" in address else socket.AF_INET

    if "::1" in (listen, to) or ":" in to:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("This machine has no IPv6.")
    if os.geteuid() not in (0, account):
        pytest.skip("Only root can act as another account.")
    with socket.socket(family(listen)) as listener:
        listener.bind((listen, 0))
        listener.listen()
        own = os.geteuid()
        os.seteuid(account)
        try:
            client = socket.socket(family(to))
        finally:
            os.seteuid(own)
        with client:
            client.connect((to, listener.getsockname()[1]))
            with listener.accept()[0] as server:
                yield client, (server.getsockname(), server.getpeername())


@pytest.mark.parametrize("account", [os.geteuid(), OTHER])
@pytest.mark.parametrize(
    ("listen", "to"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.2"),
        ("::1", "::1"),
        ("127.0.0.1", "::ffff:127.0.0.1"),
        ("::ffff:127.0.0.1", "127.0.0.1"),
    ],
)
def test_the_client_s_account_is_found(listen, to, account):
    with connected(listen, to, account) as (_, ends):
        assert sockets.peer_account(*ends) == account


def test_a_closed_client_does_not_pass_for_root():
    with connected("127.0.0.1", "127.0.0.1", os.geteuid()) as (client, ends):
        client.close()
        assert sockets.peer_account(*ends) is None


def test_a_listener_does_not_pass_for_a_client():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert sockets.peer_account(("127.0.0.1", 1), listener.getsockname()) is None
