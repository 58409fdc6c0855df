"""The endpoint that generates text: it reads the body, waits for a slot and sends the reply."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from veizik.serve import bodies
from veizik.serve.chat import prepare_chat
from veizik.serve.engine import EngineInfo
from veizik.serve.errors import ApiError
from veizik.serve.pool import HeldModel, Pool
from veizik.serve.prepared import PreparedRequest
from veizik.serve.reply import Reply, Usage
from veizik.serve.text import prepare_text
from veizik.serve.upstream import encode
from veizik_base.report import format_size

_T = TypeVar("_T")
_BODY_TIMEOUT_SECONDS = 60
_SMALL_BODY_BYTES = 1 << 16
# One thread is enough, since more would only take the interpreter from the streams.
_PARSER = ThreadPoolExecutor(1)
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]


@dataclass
class Exchange:
    """How far the reply to one request has got. `App` puts one in each request's scope."""

    send: Send
    began: float
    reply: Reply | None = None
    usage: Usage | None = None  # of a request that generates nothing, and so has no `reply`
    streaming: bool = False  # The status has been sent.

    async def write(self, data: bytes, *, more: bool = True) -> None:
        if not self.streaming:
            self.streaming = True
            await self.send(
                {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            )
        await self.send({"type": "http.response.body", "body": data, "more_body": more})

    async def end_stream(self, reply: Reply, error: ApiError | None = None) -> None:
        await self.write(reply.take() + reply.ending(error), more=False)


class Completions:
    """An ASGI endpoint. It sends no status until the engine has accepted or refused the request."""

    def __init__(self, pool: Pool, *, chat: bool) -> None:
        self.pool = pool
        self._kind = bodies.ChatRequest if chat else bodies.TextRequest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope["exchange"]
        with self.pool.admit():
            reply = await self._answer(exchange, Request(scope, receive))
            if reply.streamed:
                await exchange.end_stream(reply)
            else:
                await json_response(reply.whole())(scope, receive, send)

    async def _answer(self, exchange: Exchange, http: Request) -> Reply:
        request = await parse_body(http, self.pool.max_body, partial(bodies.parse, self._kind))
        return await unless_disconnected(self._generate(exchange, request), http.receive)

    async def _generate(
        self,
        exchange: Exchange,
        request: bodies.Request,
        new_reply: Callable[[EngineInfo], Reply] | None = None,
    ) -> Reply:
        """Generate every choice, and send a stream's events as they come."""
        async with self.pool.use(request.model, "chat") as model:
            if isinstance(request, bodies.ChatRequest):
                exchange.reply = new_reply(model.engine) if new_reply else None
                prepared = await prepare_chat(
                    request, model.engine, model.reasoning, self.pool.warn_once, exchange.reply
                )
            else:
                assert isinstance(request, bodies.TextRequest)
                prepared = await prepare_text(request, model.engine)
            reply = exchange.reply = prepared.reply
            # Choices never wait for the client, so one that reads slowly holds no slot or model.
            tasks = [
                asyncio.create_task(_choice(model, prepared, n)) for n in range(prepared.choices)
            ]
            together = asyncio.gather(*tasks)
            together.add_done_callback(lambda _: reply.changed.set())
            together.add_done_callback(lambda _: model.release())
            try:
                while not together.done():
                    await reply.changed.wait()
                    reply.changed.clear()
                    if reply.accepted and not together.done():
                        await exchange.write(reply.take())
                together.result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(together, *tasks, return_exceptions=True)
        return reply


async def _choice(model: HeldModel, prepared: PreparedRequest, index: int) -> None:
    async with model.slot():
        await prepared.generate(index)


async def unless_disconnected(work: Coroutine[None, None, _T], receive: Receive) -> _T:
    """Return the work's result. If the client goes first, cancel it and raise ClientDisconnect."""
    task = asyncio.create_task(work)
    # With the body read, the only message left to receive is that the client has gone.
    disconnected = asyncio.ensure_future(receive())
    disconnected.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        if disconnected.done():
            raise ClientDisconnect from None
        raise
    finally:
        disconnected.cancel()


def json_response(
    value: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(encode(value), status, headers, "application/json")


async def parse_body(request: Request, limit: int, parse: Callable[[bytes], _T]) -> _T:
    """Read and parse a body. A large one is parsed in a thread, so that other streams go on."""
    body = await read_body(request, limit)
    if len(body) <= _SMALL_BODY_BYTES:
        return parse(body)
    return await asyncio.get_running_loop().run_in_executor(_PARSER, parse, body)


async def read_body(request: Request, limit: int) -> bytes:
    def check(size: int) -> None:
        if size > limit:
            message = f"The body is over the limit of {format_size(limit)}. Send a smaller one."
            raise ApiError(413, "request_too_large", message)

    check(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                data += chunk
                check(len(data))
    except TimeoutError:
        message = f"The body did not arrive within {_BODY_TIMEOUT_SECONDS} seconds. Send it again."
        raise ApiError(408, "request_timeout", message, headers={"Connection": "close"}) from None
    return bytes(data)
