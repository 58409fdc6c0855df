"""The endpoints that use a model. Each reads the body, waits for the model and sends the reply."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from veizik.engine.protocol import Json, encode
from veizik.model.kinds import CHAT, EMBEDDING, RERANK
from veizik.serve.answers.bodies import ChatRequest, parse
from veizik.serve.answers.chat import count_chat
from veizik.serve.answers.reply import Generate, Reply, Usage
from veizik.serve.dialects import completions, embeddings, messages, messages_reply, responses
from veizik.serve.dialects.translation import Translation
from veizik.serve.engine import Trace
from veizik.serve.errors import ApiError
from veizik.serve.pool.pool import HeldModel, Pool
from veizik_base.report import format_size

_T = TypeVar("_T")
_BODY_TIMEOUT_SECONDS = 60
_SMALL_BODY_BYTES = 1 << 16
# One thread is enough, since more would only take the interpreter from the streams.
_PARSER = ThreadPoolExecutor(1)
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]


@dataclass
class Exchange:
    """How far the reply to one request has got. `App` puts one in each request's scope."""

    pool: Pool
    send: Send
    began: float
    caller: str = ""  # set once the request has been let in
    reply: Reply | None = None  # of a request that generates text
    usage: Usage | None = None
    trace: Trace = field(default_factory=Trace)
    streaming: bool = False  # The status has been sent.

    def use(self, name: str, kind: str = CHAT) -> AbstractAsyncContextManager[HeldModel]:
        return self.pool.use(name, kind, self.caller, self.trace)

    async def write(self, data: bytes, *, more: bool = True) -> None:
        if not self.streaming:
            assert self.reply is not None
            self.streaming = True
            headers = [(b"content-type", self.reply.stream_type), *_STREAM_HEADERS]
            await self.send({"type": "http.response.start", "status": 200, "headers": headers})
        await self.send({"type": "http.response.body", "body": data, "more_body": more})

    async def end_stream(self, error: ApiError | None = None) -> None:
        assert self.reply is not None
        await self.write(self.reply.take() + self.reply.ending(error), more=False)


@dataclass(frozen=True)
class Endpoint:
    """An ASGI endpoint. It sends no status until the engine has accepted or refused the request."""

    parse: Callable[[bytes], Any]
    # Returns the reply's body, or None for a stream that lacks only its ending.
    answer: Callable[[Exchange, Any], Coroutine[None, None, bytes | None]]
    error_json: Callable[[ApiError], Json] = ApiError.to_json

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope["exchange"]
        with exchange.pool.admit():
            request = await _parse_body(Request(scope, receive), exchange.pool.max_body, self.parse)
            # With the body read, the only message left to receive is that the client has gone.
            body = await unless_disconnected(self.answer(exchange, request), receive())
            if body is None:
                await exchange.end_stream()
            else:
                await Response(body, media_type="application/json")(scope, receive, send)


async def generate_reply(exchange: Exchange, translation: Translation) -> bytes | None:
    pool, request = exchange.pool, translation.request
    try:
        with translation.in_use(pool.warn_once):
            async with exchange.use(request.model) as model:
                reply = exchange.reply = translation.new_reply(model.engine)
                generate = await translation.prepare(model, reply)
                await _run_choices(exchange, model, reply, generate, request.choices)
    except ApiError as error:
        if exchange.reply and exchange.reply.begin_with_error(error):
            await exchange.write(exchange.reply.take())
        raise
    exchange.usage = reply.usage
    return None if reply.streamed else encode(reply.whole())


async def _run_choices(
    exchange: Exchange, model: HeldModel, reply: Reply, generate: Generate, choices: int
) -> None:
    """Generate every choice, and send a stream's events as they come."""

    async def choice(index: int) -> None:
        async with model.slot():
            await generate(index)

    # Choices never wait for the client, so a client that reads slowly holds no slot or model.
    tasks = [asyncio.create_task(choice(index)) for index in range(choices)]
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


async def _count(fields: Json, exchange: Exchange, translation: Translation) -> bytes:
    """Reply with `fields` and the length of the prompt. This takes no slot."""
    request = translation.request
    assert isinstance(request, ChatRequest)
    with translation.in_use(exchange.pool.warn_once):
        async with exchange.use(request.model) as model:
            return encode(fields | {"input_tokens": await count_chat(request, model.engine)})


async def _retrieve(exchange: Exchange, request: Any) -> bytes:
    ranks = isinstance(request, embeddings.RerankRequest)
    answer, kind = (embeddings.rerank, RERANK) if ranks else (embeddings.embed, EMBEDDING)
    async with exchange.use(request.model, kind) as model:
        reply = await answer(model, request)
    exchange.usage = Usage(prompt=reply["usage"]["prompt_tokens"])
    return msgspec.json.encode(reply)  # It writes floats many times faster than `json` does.


ENDPOINTS = {
    "/v1/chat/completions": Endpoint(completions.read_chat, generate_reply),
    "/v1/completions": Endpoint(completions.read_text, generate_reply),
    "/v1/responses": Endpoint(responses.translate, generate_reply),
    "/v1/responses/input_tokens": Endpoint(
        responses.translate, partial(_count, {"object": "response.input_tokens"})
    ),
    "/v1/messages": Endpoint(messages.translate, generate_reply, messages_reply.error_json),
    "/v1/messages/count_tokens": Endpoint(
        messages.translate, partial(_count, {}), messages_reply.error_json
    ),
    "/v1/embeddings": Endpoint(partial(parse, embeddings.EmbeddingRequest), _retrieve),
    "/v1/rerank": Endpoint(partial(parse, embeddings.RerankRequest), _retrieve),
}


async def unless_disconnected(work: Coroutine[None, None, _T], gone: Awaitable[object]) -> _T:
    """Return the work's result. If the client goes first, cancel it and raise ClientDisconnect."""
    task = asyncio.create_task(work)
    disconnected = asyncio.ensure_future(gone)
    disconnected.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        if disconnected.done():
            raise ClientDisconnect from None
        raise
    finally:
        disconnected.cancel()


async def _parse_body(request: Request, limit: int, parse: Callable[[bytes], _T]) -> _T:
    """Read and parse a body. A large one is parsed in a thread, so that other streams go on."""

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
    body = bytes(data)
    del data  # It may be large.
    if len(body) <= _SMALL_BODY_BYTES:
        return parse(body)
    return await asyncio.get_running_loop().run_in_executor(_PARSER, parse, body)
