"""Owners' scripts call these routes, to manage a licence's devices and enrolment tokens."""

import base64
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, ConfigDict, Field

from veizik_licensing import protocol
from veizik_licensing.daemon.access import enrolment, owners
from veizik_licensing.daemon.problems import Problem, wrong_credentials
from veizik_licensing.daemon.seating import device_keys, leases, seats
from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.daemon.web import context
from veizik_licensing.daemon.web.api import replies

_PAGE_SIZE = 5000

Action = Callable[[Transaction, Licence], dict[str, Any]]

router = APIRouter(prefix="/v1", tags=["Devices"])


class SwitchRequest(BaseModel):
    device: str = Field(description="An id, a name, or the start of an id")
    enabled: bool


class NewEnrolmentToken(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)  # A misspelt limit must not be ignored.

    name: str
    uses: int | None = Field(None, description="How many times it may enrol. Null for no limit")
    expires: str = Field(protocol.TOKEN_LIFETIME, description='A duration, a date or "never"')
    ephemeral: bool = False


class EnrolmentRevocation(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    name: str
    devices: bool = Field(False, description="Also switch off the devices that it enrolled")


@router.get("/devices", **replies.of(replies.Fleet, "deviceKey", "password"))
async def list_devices(
    request: Request, after: Annotated[str, Query(pattern="^[0-9a-f]{0,16}$")] = ""
) -> dict[str, Any]:
    """List the licence's devices. While `next` is not null, pass it as `after` for more."""

    def read(tx: Transaction, licence: Licence) -> dict[str, Any]:
        found = seats.list_devices(tx, licence, _PAGE_SIZE, after)
        devices = [device.as_json() for device in found]
        next_id = found[-1].id if len(found) == _PAGE_SIZE else None
        return {**_seat_summary(tx, licence), "devices": devices, "next": next_id}

    return await _as_owner_or_device(request, read)


@router.post("/devices/switch", **replies.of(replies.Fleet, "deviceKey", "password"))
async def switch_device(request: Request, body: SwitchRequest) -> dict[str, Any]:
    def change(tx: Transaction, licence: Licence) -> dict[str, Any]:
        device = seats.resolve(tx, licence, body.device)
        seats.switch(tx, licence, device, body.enabled)
        devices = [seats.resolve(tx, licence, device.id).as_json()]
        return {**_seat_summary(tx, licence), "devices": devices}

    return await _as_owner_or_device(request, change)


@router.get("/enrolment-tokens", **replies.of(replies.EnrolmentTokenList, "password"))
async def list_enrolment_tokens(request: Request) -> dict[str, Any]:
    return await _as_owner(request, lambda tx, it: {"tokens": enrolment.list_tokens(tx, it)})


@router.post("/enrolment-tokens", **replies.of(replies.CreatedEnrolmentToken, "password"))
async def create_enrolment_token(request: Request, body: NewEnrolmentToken) -> dict[str, Any]:
    """Make a token. Its text is in this answer's `token`, and is never shown again."""
    return await _as_owner(request, lambda tx, it: enrolment.create(tx, it, **body.model_dump()))


@router.post("/enrolment-tokens/revoke", **replies.of(replies.RevokedEnrolmentToken, "password"))
async def revoke_enrolment_token(request: Request, body: EnrolmentRevocation) -> dict[str, Any]:
    revoke = partial(enrolment.revoke, name=body.name, with_devices=body.devices)
    return await _as_owner(request, revoke)


def _seat_summary(tx: Transaction, licence: Licence) -> dict[str, Any]:
    usage = seats.usage(tx, licence)
    return {"plan": licence.terms.plan, "seats": usage.seats, **usage.as_json()}


async def _as_owner(request: Request, action: Action) -> dict[str, Any]:
    """Run `action` on the licence whose key and password were sent, which is locked meanwhile."""
    service, address = context.service_of(request), context.address_of(request)
    try:
        pair = base64.b64decode(context.credentials_of(request, "basic")).decode()
        key, password = pair.split(":", 1)
    except ValueError as cause:
        raise wrong_credentials() from cause
    checked = await context.in_hashing_thread(
        request, lambda: owners.authenticate(service, key, password, address)
    )

    def run() -> dict[str, Any]:
        with service.writing(f"owner at {address}") as tx:
            return action(tx, owners.lock_if_unchanged(tx, checked))

    return await to_thread.run_sync(run)


async def _as_owner_or_device(request: Request, action: Action) -> dict[str, Any]:
    """Like `_as_owner`, but also accept the key of a device that is on and may manage others."""

    def run() -> dict[str, Any]:
        proof = context.proof_of(request)
        with context.service_of(request).writing(f"device at {context.address_of(request)}") as tx:
            holder = device_keys.require_holder(tx, proof.thumbprint, lock=True)
            proof.spend(tx)
            if not holder.enabled:
                raise leases.device_off(holder)
            if not holder.may_manage:
                raise _needs_password(holder)
            return action(replace(tx, actor=f"device {holder.device_id}"), holder.licence)

    if "dpop" in request.headers:
        return await to_thread.run_sync(run)
    return await _as_owner(request, action)


def _needs_password(holder: device_keys.KeyHolder) -> Problem:
    who = "On this licence, a device" if holder.enrolled_with is None else "An enrolled device"
    message = f"{who} can't list or switch devices without the licence's password."
    return Problem(403, "password_needed", message, "Add `--key KEY --password-stdin`.")
