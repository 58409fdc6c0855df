"""The deadline for a client that stops reading."""

import asyncio
import socket

import pytest
import uvicorn
import uvloop

from veizik_base import http_server


@pytest.mark.parametrize("reads", [False, True])
def test_only_a_client_that_stops_reading_is_cut_off(monkeypatch, reads):
    monkeypatch.setattr(http_server, "_UNREAD_TIMEOUT_SECONDS", 0.5)
    size, heard = 16 << 20, asyncio.Queue()

    async def app(scope, receive, send):
        await receive()
        await send({"type": "http.response.start", "status": 200})
        for data in (bytes(size), b"end"):
            await send({"type": "http.response.body", "body": data, "more_body": True})
        heard.put_nowait(await receive())

    async def main(listener, client):
        config = uvicorn.Config(
            app, http=http_server.DeadlineProtocol, lifespan="off", log_config=None
        )
        server, loop = uvicorn.Server(config), asyncio.get_running_loop()
        serving = asyncio.create_task(server.serve([listener]))
        await loop.sock_sendall(client, b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        if reads:
            received = 0
            while received < size:
                data = await loop.sock_recv(client, 1 << 20)
                assert data
                received += len(data)
            await asyncio.sleep(1.2)  # An answer may pause for longer than the deadline.
            assert heard.empty()
            client.close()
        assert await asyncio.wait_for(heard.get(), 30) == {"type": "http.disconnect"}
        server.should_exit = True
        await serving

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
    ):
        client.setblocking(False)
        uvloop.run(main(listener, client))
