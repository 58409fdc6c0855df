"""These routes serve the device flow (RFC 8628) and its metadata (RFC 8414) to public clients."""

import secrets
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request

from veizik_licensing import protocol
from veizik_licensing.daemon.access import approvals, proofs
from veizik_licensing.daemon.problems import Denied, Problem
from veizik_licensing.daemon.web import context

Form = Annotated[dict[str, str], Depends(context.form_of)]

router = APIRouter(include_in_schema=False)


# For an issuer with a path, the RFC puts that path after the well-known one.
@router.get("/.well-known/oauth-authorization-server{path:path}")
async def metadata(request: Request) -> dict[str, Any]:
    url = context.public_url(request)
    return {
        "issuer": url,
        "device_authorization_endpoint": f"{url}/oauth/device_authorization",
        "token_endpoint": f"{url}/oauth/token",
        "grant_types_supported": [protocol.DEVICE_GRANT],
        "response_types_supported": [],
        "token_endpoint_auth_methods_supported": ["none"],
        "dpop_signing_alg_values_supported": proofs.ALGORITHMS,
    }


@router.post("/oauth/device_authorization")
def authorise_device(request: Request, form: Form) -> dict[str, Any]:
    """Start the device flow. Without a proof here, the code belongs to the first key that polls."""
    client_id = protocol.checked_name(_required(form, "client_id"), "client_id")
    proof = context.proof_of(request) if "dpop" in request.headers else None
    device = protocol.Description(
        form.get("device_id") or secrets.token_hex(8),
        form.get("device_name") or client_id,
        form.get("device_system") or "unknown",
    )
    thumbprint, address = proof.thumbprint if proof else None, context.address_of(request)
    with context.service_of(request).writing("device") as tx:
        device_code, user_code = approvals.create(tx, client_id, device, thumbprint, address)
        if proof:
            proof.spend(tx)
    page = f"{context.public_url(request)}/activate"
    return {
        "device_code": device_code,
        "user_code": user_code,
        "verification_uri": page,
        "verification_uri_complete": f"{page}?user_code={user_code}",
        "expires_in": approvals.LIFETIME_SECONDS,
        "interval": approvals.POLL_SECONDS,
    }


@router.post("/oauth/token")
def token(request: Request, form: Form) -> dict[str, Any]:
    if _required(form, "grant_type") != protocol.DEVICE_GRANT:
        raise Problem(400, "unsupported_grant_type", "Only the device flow is supported.")
    device_code, client_id = _required(form, "device_code"), _required(form, "client_id").strip()
    service, proof = context.service_of(request), context.proof_of(request)
    with service.writing("device") as tx:
        answer = approvals.poll(tx, device_code, client_id, proof.thumbprint)
        proof.spend(tx)
    if isinstance(answer, Problem):
        raise answer
    try:
        with service.writing(f"device at {context.address_of(request)}") as tx:
            approvals.redeem(tx, answer, device_code, proof.thumbprint)
    except Denied as denial:
        with service.writing("device") as tx:
            approvals.record_denial(tx, device_code, denial)
        problem = Problem(400, "access_denied", "The licence does not allow it.")
        denial.hint = service.product.with_support(denial.hint)
        problem.extra["denial"] = denial.as_json()
        raise problem from denial
    return {
        "access_token": proofs.access_token(service, proof),
        "token_type": "DPoP",
        "expires_in": proofs.TOKEN_SECONDS,
    }


def _required(form: dict[str, str], name: str) -> str:
    if not form.get(name):
        raise Problem(400, "invalid_request", f"{name} is missing.")
    return form[name]
