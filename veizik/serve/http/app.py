"""The server's routes, and the checks, error replies and records that they all share."""

import logging
import time
from collections.abc import Callable, Collection

from msgspec import structs
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from veizik.engine.protocol import encode
from veizik.serve.dialects.ollama.bodies import error_json as ollama_error
from veizik.serve.errors import ApiError, from_veizik_error, quoted, try_later
from veizik.serve.http import metrics, ollama
from veizik.serve.http.access import Access
from veizik.serve.http.endpoints import ENDPOINTS, Exchange
from veizik.serve.pool.library import Offer
from veizik.serve.pool.pool import Pool
from veizik_base.errors import VeizikError
from veizik_base.report import Reporter

_LOG = logging.getLogger(__name__)
_HEALTH = ("/health", "/healthz", "/readyz")
_CLIENT_LEFT = 499


class App:
    """The ASGI application. It checks the host and the key before it routes a request."""

    def __init__(
        self, pool: Pool, access: Access, reporter: Reporter, log: Callable[[str], None] | None
    ) -> None:
        self._pool, self._access = pool, access
        self._reporter, self._log = reporter, log
        self._metrics = metrics.Metrics(pool)
        self._started = int(time.time())
        self._routes = [
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in ENDPOINTS.items()),
            *ollama.ROUTES,
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/metrics", self._render_metrics),
            Route("/health", self._health),
            Route("/healthz", self._health),
            Route("/readyz", self._ready),
        ]
        self._router = Router(self._routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._pool, send, time.monotonic())
        # With "app" in its scope, the router raises a 404 or 405 and leaves the reply to us.
        routed = {
            **scope,
            "path": scope["path"].rstrip("/") or "/",
            "app": self,
            "exchange": exchange,
        }
        route = next((r for r in self._routes if r.matches(routed)[0] is not Match.NONE), None)
        label = _label(route) if route else "other"
        try:
            headers, probe = Headers(scope=scope), label in _HEALTH
            hosts, origins = headers.getlist("host"), headers.getlist("origin")
            self._access.check_source(hosts, origins, probe=probe)
            if not probe:
                exchange.caller = self._access.caller(headers, scope["state"].get("account"))
            await self._router(routed, receive, send)
            status = 200
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as cause:
            error = self._as_api_error(cause, route, routed["path"])
            status = error.status
            if exchange.streaming:
                await exchange.end_stream(error)
            else:
                error_json = _error_form(routed["path"])
                await _json(error_json(error), status, error.headers)(scope, receive, send)
            cause.__traceback__ = None  # Break the cycle that would keep the body in memory.
        self._record(exchange, scope, label, status)

    async def _models(self, request: Request) -> Response:
        if name := request.path_params.get("name"):
            offer = await self._pool.find(name)
            offers, alias = (await self._pool.library()).offers, name.strip().casefold()
            return _json(self._entry(alias if alias in offers else offer.model.key, offer))
        offers = (await self._pool.library(at_most_seconds_old=1)).offers
        entries = [self._entry(name, offer) for name, offer in offers.items()]
        return _json({"object": "list", "data": entries})

    def _entry(self, name: str, offer: Offer) -> dict[str, object]:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "veizik",
            "max_model_len": self._pool.context_of(offer),
            "kind": offer.model.kind,
        }

    async def _render_metrics(self, request: Request) -> Response:
        return Response(self._metrics.render(), media_type=metrics.CONTENT_TYPE)

    async def _health(self, request: Request) -> Response:
        return _json({"status": "ok"})

    async def _ready(self, request: Request) -> Response:
        try:
            await self._pool.require_ready()
        except ApiError as refusal:
            # This route needs no key, so its message says nothing of the licence.
            raise try_later(refusal.code, "The server is not taking requests.") from None
        return await self._health(request)

    def _as_api_error(self, cause: Exception, route: Route | None, path: str) -> ApiError:
        if isinstance(cause, ApiError):
            return cause
        if isinstance(cause, VeizikError):
            return from_veizik_error(cause)
        if isinstance(cause, HTTPException) and route:
            method = "POST" if route.methods == {"POST"} else "GET"
            message = f"{_label(route)} takes {method} requests."
            return ApiError(405, "method_not_allowed", message, headers={"Allow": method})
        if isinstance(cause, HTTPException):
            listed = (route for route in self._routes if route.include_in_schema)
            known = ", ".join(dict.fromkeys(map(_label, listed)))
            message = f"There is no {quoted(path)}. The routes are {known}."
            return ApiError(404, "unknown_url", message)
        message = f"Unexpected {type(cause).__name__}. This is a fault in veizik; please report it."
        self._reporter.warn(f"{message} ({cause})")
        _LOG.debug("The request failed here.", exc_info=cause)
        return ApiError(500, "internal_error", message)

    def _record(self, exchange: Exchange, scope: Scope, label: str, status: int) -> None:
        """Count a finished request in the metrics, and log it."""
        self._metrics.requests.labels(label, status).inc()
        seconds, reply = time.monotonic() - exchange.began, exchange.reply
        if reply and reply.first_token_at:
            self._metrics.first_token.observe(reply.first_token_at - exchange.began)
        if status == 200 and (usage := exchange.usage):
            self._metrics.duration.observe(seconds)
            self._metrics.count(usage)
        if self._log and label not in (*_HEALTH, "/metrics"):
            what = quoted(scope["path"]) if label == "other" else label
            self._log(f"{status} {scope['method']} {what} {seconds:.2f} s{_work(exchange, status)}")


def _work(exchange: Exchange, status: int) -> str:
    """Say for the log what a request's model did, or how far it had got."""
    model, progress, usage = exchange.trace.model, exchange.trace.progress, exchange.usage
    if not model:
        return ""
    if status == _CLIENT_LEFT:
        return f", {model}, left while {progress}"
    if not usage:
        return f", {model}"
    # The usage also counts a request with several choices, or one that writes nothing.
    total = structs.replace(
        progress,
        read_tokens=usage.prompt - usage.cached,
        reused_tokens=usage.cached,
        written_tokens=usage.completion,
    )
    return f", {model}, {total.summary}"


def _json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


def _error_form(path: str) -> Callable[[ApiError], object]:
    """Return how to write an error for an endpoint, or for an unknown path below one."""
    if path.startswith("/api/"):
        return ollama_error
    forms = (each.error_json for at, each in ENDPOINTS.items() if f"{path}/".startswith(f"{at}/"))
    return next(forms, ApiError.to_json)


def _label(route: Route) -> str:
    """Return a route's name in metrics, logs and errors: its path up to any parameter."""
    return route.path.partition("/{")[0]


def with_cors(app: ASGIApp, origins: Collection[str]) -> ASGIApp:
    """Let pages of those origins call the server. Any other request gets no CORS header."""
    if not origins:
        return app
    allowing = CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        allow_private_network=True,
        expose_headers=("Retry-After", "x-should-retry"),
    )

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        allowed = Headers(scope=scope).get("origin") in origins
        await (allowing if allowed else app)(scope, receive, send)

    return choose
