"""The blocking client and the server's client understand the engine's replies alike."""

import asyncio
from contextlib import closing

import pytest

from tests.support.failing_engine import TEMPLATE_ERROR, error_body, failing_engine
from veizik.engine.client import Client
from veizik.serve import upstream
from veizik.serve.errors import ApiError
from veizik.serve.upstream import post
from veizik_base.errors import MachineError, UsageError
from veizik_base.platform.child import Child

TOKEN = b'data: {"content": "a", "stop": false}\n\n'
TOO_LONG = error_body(400, "too long, try increasing it", "exceed_context_size_error")


@pytest.fixture
def address():
    with closing(Child()) as child:  # Its folder's path is short enough for a socket.
        yield child.folder / "engine.sock"


class Ended:
    def failure(self, doing):
        return MachineError(f"It stopped while {doing}.")


def failures(address, stream):
    """Return the error that each client raises."""
    client = Client(address, Ended())
    with pytest.raises((UsageError, MachineError)) as blocking:
        list(client.stream("/completion", {})) if stream else client.call("/completion", {})
    with pytest.raises(ApiError) as served:
        asyncio.run(post(address, "/completion", {}, (lambda event: False) if stream else None))
    return blocking.value, served.value


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("sent", "body", "status", "code"),
    [
        (400, error_body(400, "Prompt contains invalid tokens"), 400, "invalid_value"),
        (400, TOO_LONG, 400, "context_length_exceeded"),
        (500, error_body(500, TEMPLATE_ERROR), 400, "invalid_value"),
        (500, error_body(500, "JSON schema error at #: no such type"), 400, "invalid_value"),
        (503, error_body(503, "Loading model"), 503, "engine_unavailable"),
        (500, error_body(500, "Compute error."), 500, "engine_error"),
        (501, error_body(501, "This server does not support embeddings."), 500, "engine_error"),
        (404, error_body(404, "File Not Found"), 500, "engine_error"),
        (500, b"Internal Server Error", 500, "engine_error"),
    ],
)
def test_only_a_rejected_request_is_the_caller_s_fault(address, stream, sent, body, status, code):
    with failing_engine(address, sent, body):
        blocking, served = failures(address, stream)
    assert (served.status, served.code) == (status, code)
    assert ("Retry-After" in served.headers) == (status == 503)
    assert isinstance(blocking, UsageError if status == 400 else MachineError)
    assert "raise_exception" not in served.message + blocking.message


@pytest.mark.parametrize(
    ("rest", "status", "said"),
    [
        (b"data: %b\n\n" % error_body(500, "Compute error."), 500, "Compute error."),
        (b"data: %b\n\n" % error_body(503, "no slot available"), 503, "no slot available"),
        (b"data: {broken\n\n", 500, "not JSON"),
        (b"", 503, "stopped"),
    ],
)
def test_a_stream_that_breaks_off_is_a_failure(address, rest, status, said):
    with failing_engine(address, 200, TOKEN + rest):
        blocking, served = failures(address, stream=True)
    assert (served.status, type(blocking)) == (status, MachineError)
    assert said in served.message and said in blocking.message


def test_the_first_token_does_not_wait_behind_a_report_of_progress(address, monkeypatch):
    monkeypatch.setattr(upstream, "_BATCH_SECONDS", 3600)

    async def first_token():
        seen = asyncio.Queue()

        async def engine(reader, writer):
            writer.write(b'HTTP/1.1 200 OK\r\n\r\ndata: {"prompt_progress": {}}\n\n')
            while "prompt_progress" not in await seen.get():
                pass
            writer.write(TOKEN)
            await reader.read()
            writer.close()

        def handler(event):
            seen.put_nowait(event)
            return "content" in event

        async with await asyncio.start_unix_server(engine, address), asyncio.timeout(30):
            await post(address, "/completion", {}, handler)
        return seen.get_nowait()

    assert asyncio.run(first_token())["content"] == "a"
