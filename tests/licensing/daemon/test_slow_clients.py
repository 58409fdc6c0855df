import select
import socket
from urllib.parse import urlsplit

import pytest

from veizik_base import http_server

WHOLE = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
POST = (
    b"POST /oauth/token HTTP/1.1\r\nHost: localhost\r\nContent-Length: 5000\r\n"
    b"Content-Type: application/x-www-form-urlencoded\r\n\r\n"
)
HALF = b"GET /healthz HTTP/1.1\r\nX-Slow: "


@pytest.mark.parametrize(
    ("answered", "opening", "drip"),
    [
        (b"", b"", b""),
        (b"", HALF, b"a"),
        (b"", POST, b"a"),
        (WHOLE, HALF, b"a"),
        (WHOLE, b"", b"\n"),
    ],
    ids=["silence", "header", "body", "second header", "blank lines"],
)
def test_a_request_that_never_ends_is_cut_off(simple, monkeypatch, answered, opening, drip):
    monkeypatch.setattr(http_server, "_HEADER_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(http_server, "_BODY_TIMEOUT_SECONDS", 0.5)
    with socket.create_connection(("127.0.0.1", urlsplit(simple.url).port), timeout=20) as client:
        client.sendall(answered)
        assert not answered or b"200 OK" in client.recv(1 << 16)
        client.sendall(opening)
        with pytest.raises(ConnectionError):
            for _ in range(200):
                client.sendall(drip)
                if select.select([client], [], [], 0.1)[0] and not client.recv(1 << 16):
                    raise ConnectionResetError
