"""Compares `veizik serve` with a bare llama-server, in each API, at 1 and 8 clients.

    python benchmarks/serve.py [--model MODEL] [--seconds 25] [--api chat responses messages ollama]

The targets are 97% of the bare engine's tokens a second, and at most 5 ms or 2% more to the first
token. The bare engine is the server's own, asked directly on its socket, so its settings and its
place in memory are the same. It always gets the chat request that the server's own amounts to.
The two take turns, and each figure is a median over the turns. It uses the installed, activated
engine, and the model must have been pulled.
"""

import asyncio
import itertools
import json
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import mean, median
from urllib.parse import urlsplit

import uvloop
from harness import argument_parser

from tests.support.cli import EXECUTABLE
from tests.support.processes import engine_of
from veizik.cli.console import table

_TOKENS = 32
_MIN_SHARE, _MAX_DELAY, _MAX_DELAY_SHARE = 0.97, 0.005, 0.02
# Spelt out, because the two have different defaults.
_SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0, "presence_penalty": 0}
_NUMBERS = itertools.count(10_000, 7919)


@dataclass(frozen=True)
class Api:
    path: str
    messages: str  # the request's field for the conversation
    limit: str  # the request's field for the most tokens
    first_token: bytes  # what the first token's event holds
    count: bytes  # the reply's field for the tokens generated
    settings: str = ""  # the request's field for the limit and the sampling, if they are nested


_APIS = {
    "chat": Api(
        "/v1/chat/completions", "messages", "max_tokens", b'"content"', b"completion_tokens"
    ),
    "responses": Api("/v1/responses", "input", "max_output_tokens", b'"delta"', b"output_tokens"),
    "messages": Api("/v1/messages", "messages", "max_tokens", b'"text_delta"', b"output_tokens"),
    "ollama": Api("/api/chat", "messages", "num_predict", b'"content"', b"eval_count", "options"),
}


@contextmanager
def running(*options):
    """Yield the server's process, and a function that connects to it."""
    command = [EXECUTABLE, "serve", "--port", "0", "--json", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            line = process.stdout.readline() or sys.exit(process.wait())
            port = urlsplit(json.loads(line)["url"]).port
            yield process, partial(asyncio.open_connection, "127.0.0.1", port)
        finally:
            process.terminate()


def request(body, path="/v1/chat/completions", method="POST"):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


async def ask(connect, api, stream):
    """Return the seconds to the first token. Each question is new, so that none is cached."""
    question = f"{next(_NUMBERS) % 90_000 + 10_000}: tell me a story about a lighthouse."
    settings = _SAMPLING | {api.limit: _TOKENS, "ignore_eos": True}
    body = ({api.settings: settings, "think": False} if api.settings else settings) | {
        api.messages: [{"role": "user", "content": question}],
        "chat_template_kwargs": {"enable_thinking": False},
        "stream": stream,
        "stream_options": {"include_usage": True},
    }
    began = time.perf_counter()
    reader, writer = await connect()
    writer.write(request(body, api.path))
    await reader.readuntil(api.first_token if stream else b"\r\n\r\n")
    first = time.perf_counter() - began
    rest = await reader.read()
    writer.close()
    assert b'"%b":%d' % (api.count, _TOKENS) in rest.replace(b" ", b""), rest
    return first


async def turn(connect, api, clients, stream):
    began = time.perf_counter()
    firsts = await asyncio.gather(*(ask(connect, api, stream) for _ in range(clients)))
    return clients * _TOKENS / (time.perf_counter() - began), mean(firsts)


async def compare(front, bare, name, clients, stream, seconds):
    apis = {front: _APIS[name], bare: _APIS["chat"]}
    await turn(front, apis[front], clients, stream)
    # With many clients, turns are longer and first tokens vary more.
    results, end = {front: [], bare: []}, time.monotonic() + seconds * min(clients, 3)
    while time.monotonic() < end:
        for connect in (front, bare, bare, front):
            results[connect].append(await turn(connect, apis[connect], clients, stream))
    pairs = list(zip(results[front], results[bare], strict=True))
    rate, first = (median(figures) for figures in zip(*results[bare], strict=True))
    share = median(ours[0] / theirs[0] for ours, theirs in pairs)
    delay = median(ours[1] - theirs[1] for ours, theirs in pairs)
    prompt = not stream or delay <= max(_MAX_DELAY, _MAX_DELAY_SHARE * first)
    return (
        name,
        clients,
        "streamed" if stream else "whole",
        len(pairs),
        f"{rate:.0f}",
        f"{share:.1%}",
        f"{first * 1000:.1f} ms" if stream else "",
        f"{delay * 1000:+.1f} ms" if stream else "",
        "met" if share >= _MIN_SHARE and prompt else "MISSED",
    )


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="smollm2_135m")
    parser.add_argument("--seconds", type=float, default=25, help="for one client's rows")
    parser.add_argument("--api", nargs="+", choices=_APIS, default=list(_APIS))
    options = parser.parse_args()
    with running(options.model, "--slots", 8) as (process, front):
        command = engine_of(process).cmdline()
        bare = partial(asyncio.open_unix_connection, command[command.index("--host") + 1])
        rows = [
            uvloop.run(compare(front, bare, name, clients, stream, options.seconds))
            for name in options.api
            for stream in (True, False)
            for clients in (1, 8)
        ]
    rates, firsts = ("Bare tokens/s", "veizik"), ("Bare first token", "veizik")
    table(rows, ("API", "Clients", "Answer", "Turns", *rates, *firsts, "Target"))
    return any(row[-1] != "met" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
