"""The middleware checks each request's Host and size, adds headers, and counts and logs it."""

import logging
import re
import time

from fastapi import Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from veizik_base.addresses import is_loopback
from veizik_licensing.daemon.access import proofs
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.web.metrics import Metrics
from veizik_licensing.daemon.web.pages import uploads

MAX_BODY_BYTES = 64 << 10
DPOP_ALGS = f'algs="{" ".join(proofs.ALGORITHMS)}"'
_LOG = logging.getLogger(__name__)

_HOST = re.compile(r"(?:\[([0-9a-f:]+)\]|([a-z0-9.-]+))(?::[0-9]{1,5})?")
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"}
_CONTENT_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    b"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = (
    (b"content-security-policy", _CONTENT_POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
)


class RequestMiddleware:
    def __init__(
        self, app: ASGIApp, service: Service, metrics: Metrics, public_url: str | None
    ) -> None:
        self._app, self._service, self._metrics = app, service, metrics
        self._loopback_only = public_url is None
        self._headers = list(_HEADERS)
        if public_url and public_url.startswith("https:"):
            self._headers.append((b"strict-transport-security", b"max-age=31536000"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status, received = time.perf_counter(), 500, 0
        headers: dict[bytes, bytes] = dict(scope["headers"])
        limit = uploads.body_limit(scope) or MAX_BODY_BYTES

        async def limited_receive() -> Message:
            nonlocal received
            if int(headers.get(b"content-length", 0)) <= limit:
                message = await receive()
                received += len(message.get("body", b""))
                if received <= limit:
                    return message
            raise HTTPException(413, f"A request may hold {limit:,} bytes at most.")

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *self._headers]
                if status == 401 and b"www-authenticate" not in dict(message["headers"]):
                    challenge = _challenge(scope["path"], signed=b"dpop" in headers)
                    message["headers"].append((b"www-authenticate", challenge.encode()))
                if b"dpop" in headers:
                    nonce = proofs.current_nonce(self._service)
                    message["headers"].append((b"dpop-nonce", nonce.encode()))
            await send(message)

        app = self._check_host(headers) or self._app
        try:
            await app(scope, limited_receive, send_with_headers)
        finally:
            self._report(scope, status, time.perf_counter() - started)
        return None

    def _check_host(self, headers: dict[bytes, bytes]) -> Response | None:
        if self._loopback_only:
            # Otherwise a web page could reach a loopback service through a name of its own.
            host = _HOST.fullmatch(headers.get(b"host", b"").decode("latin-1").lower())
            if not host or not is_loopback(host[1] or host[2]):
                message = "This licence service has no public address."
                hint = "Its vendor must give it one with --public-url."
                if b"text/html" in headers.get(b"accept", b""):
                    return PlainTextResponse(f"{message} {hint}", 400)
                return JSONResponse(Problem(400, "invalid_request", message, hint).as_json(), 400)
        return None

    def _report(self, scope: Scope, status: int, seconds: float) -> None:
        """Count and log a request by its route's pattern, since its URL may hold a key or code."""
        route = getattr(scope.get("route"), "path", "other")
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._metrics.requests.labels(method, route, status).inc()
        self._metrics.seconds.labels(route).observe(seconds)
        # Every device asks for a nonce first, which is not worth a line.
        if (error := scope.get("veizik.error")) != "use_dpop_nonce":
            fields = {"method": method, "route": route, "status": status, "error": error}
            fields |= {"ms": round(seconds * 1000, 1), "address": (scope["client"] or [None])[0]}
            _LOG.info("request", extra={"fields": fields})


def _challenge(path: str, *, signed: bool) -> str:
    """Return the way to authenticate, which HTTP requires every 401 to name."""
    if not path.startswith("/v1/"):
        return 'Form realm="veizik"'  # For Basic, a browser would show a dialogue of its own.
    return f"DPoP {DPOP_ALGS}" if signed else 'Basic realm="veizik", charset="UTF-8"'
