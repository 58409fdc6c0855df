"""The routes of Ollama's API."""

import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NoReturn

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from veizik.engine.protocol import Json, encode
from veizik.model.context import trained_context
from veizik.model.kinds import EMBEDDING
from veizik.serve.answers.bodies import ChatRequest, TextRequest, parse
from veizik.serve.answers.reply import Generate, Reply, Usage
from veizik.serve.dialects import embeddings
from veizik.serve.dialects.ollama import bodies, lists
from veizik.serve.dialects.ollama.reply import OllamaReply, durations, line
from veizik.serve.dialects.translation import Translation
from veizik.serve.errors import ApiError
from veizik.serve.http.endpoints import Endpoint, Exchange, generate_reply
from veizik.serve.pool.pool import HeldModel, Pool

_VERSION = "0.24.0"  # of the API. Clients compare it to learn what they may send.
_COMMANDS = {
    "pull": "pull OWNER/REPO",
    "create": "import NAME PATH",
    "blobs/{digest}": "import NAME PATH",
    "copy": "import NAME PATH",
    "push": "publish model add KEY PATH",
    "delete": "remove MODEL",
}


@dataclass(frozen=True, kw_only=True)
class _Translation(Translation):
    """Ollama's clients never shorten a conversation, so the server leaves out its oldest turns."""

    ask: bodies.Ask
    shorter: Iterator[ChatRequest | TextRequest]
    warn: Callable[[str], None]

    async def prepare(self, model: HeldModel, reply: Reply) -> Generate:
        self.ask.keep(model)
        model = replace(model, engine=(engine := replace(model.engine, limit_is_ceiling=True)))
        expected = self.ask.options.get("num_ctx")
        # A client that counts on more room than there is must hear of it.
        misled = isinstance(expected, int) and engine.context < min(
            expected, trained_context(engine.weights.header)
        )
        for request in chain([self.request], () if misled else self.shorter):
            try:
                generate = await Translation(request, self.new_reply).prepare(model, reply)
            except ApiError as error:
                if error.code != "context_length_exceeded":
                    raise
                too_long = error
                continue
            if request is not self.request:
                self.warn(f"A conversation outgrew {engine.model.key}'s context, and lost turns.")
            return generate
        raise too_long


def _read(
    kind: type[bodies.Ask], body: bytes
) -> tuple[bodies.Ask, Iterator[ChatRequest | TextRequest]]:
    ask = parse(kind, body)
    if ask.empty:
        return ask, iter(())
    attempts = ask.attempts()
    return ask, chain([next(attempts)], attempts)  # The first is checked here, off the event loop.


async def _ask(
    exchange: Exchange, read: tuple[bodies.Ask, Iterator[ChatRequest | TextRequest]]
) -> bytes | None:
    ask, attempts = read
    if not (request := next(attempts, None)):
        reason = await _load_or_unload(exchange, ask)
        return encode(line(ask) | {"done": True, "done_reason": reason})
    translation = _Translation(
        request,
        lambda engine: OllamaReply(ask, exchange.began),
        ask=ask,
        shorter=attempts,
        warn=exchange.pool.warn_once,
    )
    return await generate_reply(exchange, translation)


async def _load_or_unload(exchange: Exchange, use: bodies.Use) -> str:
    pool = exchange.pool
    model = (await pool.find(use.model)).model
    if use.keep_alive == 0 and not pool.pinned:
        await pool.unload(model.key, "a client asked for it")
        return "unload"
    async with exchange.use(use.model, model.kind) as held:
        use.keep(held)
    return "load"


async def _embed(exchange: Exchange, embed: bodies.Embed) -> bytes:
    vectors: list[list[float]] = []
    loaded, exchange.usage = time.monotonic(), Usage()
    if embed.input in (None, "", []):
        await _load_or_unload(exchange, embed)
    else:
        request = embed.translate()
        async with exchange.use(embed.model, EMBEDDING) as model:
            embed.keep(model)
            loaded, reply = time.monotonic(), await embeddings.embed(model, request)
        vectors = [each["embedding"] for each in reply["data"]]
        exchange.usage.prompt = reply["usage"]["prompt_tokens"]
    if isinstance(embed, bodies.EmbedOne):
        return msgspec.json.encode({"embedding": vectors[0] if vectors else []})
    head = {"model": embed.model, "embeddings": vectors, "prompt_eval_count": exchange.usage.prompt}
    return msgspec.json.encode(head | durations(exchange.began, loaded))


async def _show(exchange: Exchange, named: bodies.Named) -> bytes:
    return encode(await lists.show(exchange.pool, named.model))


async def _list(describe: Callable[[Pool], Awaitable[Json]], request: Request) -> Response:
    listed = await describe(request.scope["exchange"].pool)
    return Response(encode(listed), media_type="application/json")


async def _refuse(command: str, request: Request) -> NoReturn:
    message = f"Models can't be changed over HTTP. On the server's machine, run `veizik {command}`."
    raise ApiError(403, "not_over_http", message)


_ENDPOINTS = {
    "chat": Endpoint(partial(_read, bodies.Chat), _ask),
    "generate": Endpoint(partial(_read, bodies.Generate), _ask),
    "embed": Endpoint(partial(parse, bodies.Embed), _embed),
    "embeddings": Endpoint(partial(parse, bodies.EmbedOne), _embed),
    "show": Endpoint(partial(parse, bodies.Named), _show),
}
ROUTES = [
    *(Route(f"/api/{name}", endpoint, methods=["POST"]) for name, endpoint in _ENDPOINTS.items()),
    Route("/api/tags", partial(_list, lists.tags)),
    Route("/api/ps", partial(_list, lists.running)),
    Route(
        "/api/version",
        Response(encode({"version": _VERSION}), media_type="application/json"),
        methods=["GET"],
    ),
    # Clients look for these words before they send anything else.
    Route("/", PlainTextResponse("Ollama is running"), methods=["GET"], include_in_schema=False),
    *(
        Route(
            f"/api/{name}",
            partial(_refuse, command),
            methods=["POST", "DELETE", "HEAD"],
            include_in_schema=False,
        )
        for name, command in _COMMANDS.items()
    ),
]
