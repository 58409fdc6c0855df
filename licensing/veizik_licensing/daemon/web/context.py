"""These helpers give a route the service, and the sender's address, credentials and proof."""

from collections.abc import Callable
from typing import TypeVar

from anyio import to_thread
from fastapi import Request

from veizik_base.errors import UsageError
from veizik_licensing.daemon.access import proofs
from veizik_licensing.daemon.service import Service

_T = TypeVar("_T")
MAX_FIELD_BYTES = 4 << 20  # Only a batch of air-gap requests comes near it.


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def address_of(request: Request) -> str:
    """Return the sender's address. Behind a declared proxy, it comes from X-Forwarded-For."""
    return request.client.host[:64] if request.client else "unknown"


def public_url(request: Request) -> str:
    """Return the public address, or else the Host, which the middleware has checked is loopback."""
    configured: str | None = request.app.state.public_url
    return configured or f"{request.scope['scheme']}://{request.headers['host']}"


def credentials_of(request: Request, scheme: str) -> str:
    given, _, value = request.headers.get("authorization", "").partition(" ")
    return value.strip() if given.lower() == scheme else ""


def proof_of(request: Request) -> proofs.Proof:
    headers = request.headers.getlist("dpop")
    if len(headers) != 1:
        raise proofs.invalid_proof("there must be one DPoP header")
    url = public_url(request) + request.scope["path"]
    token = credentials_of(request, "dpop")
    return proofs.check_proof(service_of(request), headers[0], request.method, url, token)


async def form_of(request: Request) -> dict[str, str]:
    form = await request.form(max_files=0, max_fields=32, max_part_size=MAX_FIELD_BYTES)
    values = {name: str(value) for name, value in form.items()}
    if len(values) != len(form.multi_items()):
        raise UsageError("A parameter is given twice.", "Send each one once.")
    return values


async def in_hashing_thread(request: Request, call: Callable[[], _T]) -> _T:
    """Run a call that checks a password or token in its own pool, so floods block no renewal."""
    return await to_thread.run_sync(call, limiter=request.app.state.hashing)
