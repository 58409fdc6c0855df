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
from veizik_base.hints import ask_vendor
from veizik_base.times import MINUTE
from veizik_licensing.daemon import stock
from veizik_licensing.daemon.audit import events
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.web import context
from veizik_licensing.daemon.web.api import (
    admin,
    device_api,
    download_api,
    oauth,
    owner_api,
    replies,
)
from veizik_licensing.daemon.web.metrics import Metrics
from veizik_licensing.daemon.web.middleware import DPOP_ALGS, RequestMiddleware
from veizik_licensing.daemon.web.pages import (
    air_gap_page,
    approval_page,
    browser,
    device_page,
    enrolment_page,
    password_page,
)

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


@_operations.get("/healthz", **replies.of(replies.Health))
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
    for api in (device_api, owner_api, download_api, oauth, admin):
        app.include_router(api.router)
    for page in (
        air_gap_page,
        approval_page,
        device_page,
        enrolment_page,
        password_page,
    ):
        app.include_router(page.router, include_in_schema=False)
    app.add_api_route("/static/{name}", browser.static, include_in_schema=False)
    app.include_router(_operations)
    for kind in (VeizikError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _answer_error)
    app.add_exception_handler(browser.SignInNeeded, lambda request, needed: needed.args[0])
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
        return browser.BrowserRequest(request).page("problem.html", _for_owner(error, problem))
    problem.hint = context.service_of(request).product.with_support(problem.hint)
    if path.startswith("/oauth/") and status == 401:
        status = 400
    elif problem.code in ("use_dpop_nonce", "invalid_dpop_proof", "invalid_token"):
        problem.headers.setdefault("WWW-Authenticate", f'DPoP error="{problem.code}", {DPOP_ALGS}')
    return JSONResponse(problem.as_json(), status, problem.headers)


def _for_owner(error: Exception, problem: Problem) -> Problem:
    """Reword the web framework's errors, which are written for programmers."""
    if not isinstance(error, RequestValidationError | HTTPException):
        return problem
    if isinstance(error, HTTPException) and error.status_code not in (404, 405):
        fault = "is too large" if error.status_code == 413 else "could not be read"
        words = f"That form {fault}, so nothing was changed.", "Go back and try again."
    else:
        words = "There is no page at this address.", "Check it, or go on from your devices."
    return Problem(problem.status, problem.code, *words, problem.headers)


def _as_problem(error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, UsageError):
        return Problem(400, "invalid_request", error.message, error.hint)
    if isinstance(error, RequestValidationError):
        # The value is left out, since it may be a password.
        faults = (f"{'.'.join(map(str, e['loc']))!a}: {e['msg']}" for e in error.errors()[:5])
        return Problem(400, "invalid_request", "; ".join(faults), "See /openapi.json.")
    if isinstance(error, HTTPException) and error.status_code == 404:
        hint = ask_vendor("Check the address, or tell the vendor.")
        return Problem(404, "no_such_route", "The licence service has no such address.", hint)
    if isinstance(error, HTTPException):
        headers = dict(error.headers or {})
        return Problem(error.status_code, "invalid_request", error.detail, headers=headers)
    if isinstance(error, ClientDisconnect):
        return Problem(400, "invalid_request", "The request was cut short.")
    _LOG.error(str(error) if isinstance(error, VeizikError) else type(error).__name__)
    return Problem(503, "unavailable", "The licence service has a fault.", "Try again shortly.")
