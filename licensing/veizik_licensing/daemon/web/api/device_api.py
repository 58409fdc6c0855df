"""Devices call these routes."""

from typing import Any

from anyio import to_thread
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from msgspec.structs import replace
from pydantic import BaseModel, Field

from veizik_base.times import LAST_TIME
from veizik_licensing import protocol
from veizik_licensing.daemon.access import enrolment, granting, owners
from veizik_licensing.daemon.access.proofs import Proof
from veizik_licensing.daemon.seating import leases, versions
from veizik_licensing.daemon.web import context
from veizik_licensing.daemon.web.api import replies
from veizik_licensing.lease import Lease, Refusal

router = APIRouter(prefix="/v1", tags=["Devices"])


class RequestSequence(BaseModel):
    previous: str = Field(pattern=f"^{protocol.NONCE}$", description="The held lease's series")
    series: str = Field(pattern=f"^{protocol.NONCE}$", min_length=1, description="New per lease")
    attempt: int = Field(ge=1, lt=1 << 31, description="Counts the requests of this series")


class LeaseRequest(BaseModel):
    nonce: str = Field("", pattern=f"^{protocol.NONCE}$", description="Repeated in the answer")
    clock: int | None = Field(None, ge=0, le=LAST_TIME, description="The device's Unix time")
    versions: Any = Field(
        None,
        description="The versions on the device. A report that is not valid is ignored",
        examples=[{"veizik": "1.0.0", "engine": "1.2.0", "models": {"acme": "2.0.0"}}],
    )
    sequence: RequestSequence | None = None

    def signed_by(self, proof: Proof) -> leases.DeviceRequest:
        reported = versions.stored_form(self.versions)
        sequence = protocol.Sequence(**self.sequence.model_dump()) if self.sequence else None
        return leases.DeviceRequest(
            proof.thumbprint, self.nonce, self.clock, versions=reported, sequence=sequence
        )


class DeviceDescription(BaseModel):
    id: str = Field(pattern=f"^{protocol.DEVICE_ID}$")
    name: str
    system: str


class ActivationRequest(LeaseRequest):
    key: str
    password: str
    device: DeviceDescription


class EnrolmentRequest(LeaseRequest):
    token: str
    device: DeviceDescription


@router.post("/lease", **replies.of(replies.Granted, "deviceKey"))
async def renew(request: Request, body: LeaseRequest) -> JSONResponse:
    """Renew a lease. Answers a signed `{"lease": …}`, or 403 with a signed `{"refusal": …}`."""
    service, proof = context.service_of(request), context.proof_of(request)
    statement = await to_thread.run_sync(granting.renew, service, proof, body.signed_by(proof))
    return _signed_response(request, statement)


@router.post("/activate", **replies.of(replies.Granted, "deviceKey"))
async def activate(request: Request, body: ActivationRequest) -> JSONResponse:
    """Take a seat with the licence's key and password. Answers `{"lease": …}`."""
    service, proof = context.service_of(request), context.proof_of(request)
    address = context.address_of(request)
    device = protocol.Description(body.device.id, body.device.name, body.device.system)
    checked = await context.in_hashing_thread(
        request, lambda: owners.authenticate(service, body.key, body.password, address)
    )

    def take_seat() -> Lease:
        with service.writing(f"owner at {address}") as tx:
            proof.spend(tx)
            licence = owners.lock_if_unchanged(tx, checked)
            return leases.activate(tx, licence, device, body.signed_by(proof))

    return _signed_response(request, await to_thread.run_sync(take_seat))


@router.post("/enrol", **replies.of(replies.Granted, "deviceKey"))
async def enrol(request: Request, body: EnrolmentRequest) -> JSONResponse:
    """Take a seat with an enrolment token. Repeated with the same key, it renews the lease."""
    service, proof = context.service_of(request), context.proof_of(request)
    address = context.address_of(request)
    device = protocol.Description(body.device.id, body.device.name, body.device.system)
    token = await context.in_hashing_thread(
        request, lambda: enrolment.authenticate(service, body.token, address)
    )
    statement = await to_thread.run_sync(
        enrolment.enrol, service, token, proof, device, body.signed_by(proof), address
    )
    return _signed_response(request, statement)


@router.post("/deactivate", **replies.of(replies.Deactivated, "deviceKey"))
def deactivate(request: Request) -> dict[str, bool]:
    """Give the seat back and remove the device's key."""
    proof = context.proof_of(request)
    with context.service_of(request).writing(f"device at {context.address_of(request)}") as tx:
        proof.spend(tx)
        takes_seat = leases.deactivate(tx, proof.thumbprint)
    return {"deactivated": True, "lease_takes_seat": takes_seat}


@router.get("/authority", **replies.of(replies.Authority))
def authority(request: Request) -> dict[str, Any]:
    """Return the public key that a publisher pins, and the fingerprint of the signing key."""
    service = context.service_of(request)
    service.check_keys()  # A replica must not offer a key that has been replaced.
    keys = protocol.Authority(service.state.authority, service.state.signing_fingerprint() or "")
    return {"format": protocol.AUTHORITY_FORMAT, **keys.to_json()}


def _signed_response(request: Request, statement: Lease | Refusal) -> JSONResponse:
    service = context.service_of(request)
    if isinstance(statement, Refusal):
        statement = replace(statement, hint=service.product.with_support(statement.hint))
    envelope = service.signer().sign(statement)
    if isinstance(statement, Lease):
        request.app.state.metrics.leases.labels("granted").inc()
        return JSONResponse({"lease": envelope})
    request.app.state.metrics.leases.labels(statement.reason).inc()
    why = {"error": statement.reason, "error_description": statement.message}
    return JSONResponse({**why, "refusal": envelope}, 403)
