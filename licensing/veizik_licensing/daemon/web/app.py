"""Assembles the routes, and turns every error into one form."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from veizik_base.errors import UsageError, VeizikError
from veizik_base.times import MINUTE
from veizik_licensing.daemon import events, stock
from veizik_licensing.daemon.hints import HintCache
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.renewals import RenewalQueue
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.web import (
    admin_api,
    browser,
    context,
    device_api,
    download_api,
    link_page,
    oauth,
    owner_api,
    pages,
    replies,
    shop_api,
)
from veizik_licensing.daemon.web.metrics import Metrics
from veizik_licensing.daemon.web.middleware import DPOP_ALGS, RequestMiddleware

_LOG = logging.getLogger(__name__)
_SWEEP_SECONDS = 5 * MINUTE
_FOR_PROGRAMS = ("/v1/", "/oauth/", "/admin/", "/.well-known/", "/healthz", "/metrics")
_SECURITY = {
    "deviceKey": {"type": "apiKey", "in": "header", "name": "DPoP", "description": "RFC 9449"},
    "password": {"type": "http", "scheme": "basic", "description": "Licence key and password"},
    "adminToken": {"type": "http", "scheme": "bearer", "description": "`veizik licensing token`"},
}
_ERROR = {"description": "An error", "model": replies.Error}

_operations = APIRouter(tags=["Operations"])


@_operations.get("/healthz", responses=replies.of(replies.Health))
def health(request: Request) -> dict[str, str]:
    """Answer 200 while the database can be written and a lease signed, and otherwise 503."""
    context.service_of(request).check_health()
    return {"status": "ok"}


@_operations.get("/metrics", response_class=Response)
def metrics(request: Request) -> Response:
    """Return the metrics in Prometheus's text format."""
    text = generate_latest(request.app.state.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = _SECURITY
        return document


def create_app(service: Service, public_url: str | None) -> FastAPI:
    # FastAPI's documentation pages are off, because they load scripts from elsewhere.
    app = _App(
        title="veizik licence service",
        version="1",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": _ERROR, "5XX": _ERROR},
        # Without this, a generated client would leave out the address's path prefix.
        servers=[{"url": public_url}] if public_url else None,
        lifespan=_lifespan,
    )
    app.state.service, app.state.public_url = service, public_url
    app.state.metrics = Metrics(service)
    app.state.renewals, app.state.hints = RenewalQueue(service), HintCache(service)
    for module in (
        device_api,
        owner_api,
        download_api,
        oauth,
        admin_api,
        shop_api,
        link_page,
        pages,
    ):
        app.include_router(module.router)
    app.include_router(_operations)
    for kind in (VeizikError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _answer_error)
    app.add_middleware(
        RequestMiddleware, service=service, metrics=app.state.metrics, public_url=public_url
    )
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.hashing = anyio.CapacityLimiter(min(4, os.cpu_count() or 1))
    app.state.transfers = download_api.Transfers()
    sweeper = asyncio.create_task(_keep_sweeping(app.state.service))
    yield
    sweeper.cancel()


async def _keep_sweeping(service: Service) -> None:
    while True:
        try:
            await anyio.to_thread.run_sync(service.sweep)
            await anyio.to_thread.run_sync(events.announce_ends, service)
            await anyio.to_thread.run_sync(stock.record, service)
        except VeizikError as error:
            _LOG.error(error.message)
        await asyncio.sleep(_SWEEP_SECONDS)


async def _answer_error(request: Request, error: Exception) -> Response:
    problem = _as_problem(error)
    request.scope["veizik.error"] = problem.code
    status, path = problem.status, request.scope["path"]
    if "text/html" in request.headers.get("accept", "") and not path.startswith(_FOR_PROGRAMS):
        return browser.BrowserRequest(request).page("problem.html", problem)
    problem.hint = context.service_of(request).product.with_contact(problem.hint)
    if path.startswith("/oauth/") and status == 401:
        status = 400
    elif problem.code in ("use_dpop_nonce", "invalid_dpop_proof", "invalid_token"):
        problem.headers.setdefault("WWW-Authenticate", f'DPoP error="{problem.code}", {DPOP_ALGS}')
    return JSONResponse(problem.as_json(), status, problem.headers)


def _as_problem(error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, UsageError):
        return Problem(400, "invalid_request", error.message, error.hint)
    if isinstance(error, RequestValidationError):
        # The value is left out, since it may be a password.
        faults = (f"{'.'.join(map(str, e['loc']))!a}: {e['msg']}" for e in error.errors()[:5])
        return Problem(400, "invalid_request", "; ".join(faults), "See /openapi.json.")
    if isinstance(error, HTTPException):
        code = "no_such_route" if error.status_code == 404 else "invalid_request"
        problem = Problem(error.status_code, code, error.detail)
        problem.headers.update(error.headers or {})
        return problem
    if isinstance(error, ClientDisconnect):
        return Problem(400, "invalid_request", "The request was cut short.")
    _LOG.error(str(error) if isinstance(error, VeizikError) else type(error).__name__)
    return Problem(503, "unavailable", "The licence service has a fault.", "Try again shortly.")
