"""Describes the service's JSON replies for the OpenAPI document. No reply is checked against it.

A key that a stored reply may lack needs a default, because a retry gets that reply unchanged.
"""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

_NEXT = "Pass it as `after` for the next page. It is null on the last"


def of(reply: type[BaseModel], *security: str, status: int = 200) -> dict[str, Any]:
    """Return the arguments that describe a route's reply, and the ways to authenticate to it."""
    schemes: list[dict[str, list[str]]] = [{scheme: []} for scheme in security]
    extra = {"security": schemes} if security else None
    return {"status_code": status, "responses": {status: {"model": reply}}, "openapi_extra": extra}


class Error(BaseModel):
    error: str = Field(description="A code for programs")
    error_description: str
    hint: str | None = None


class Health(BaseModel):
    status: str


class Licence(BaseModel):
    id: str
    state: Literal["active", "expired", "suspended", "revoked"]
    owner: str
    plan: str
    seats: int
    expires_at: datetime | None
    lease: str
    grace: str
    reclaim: bool
    models: list[str]
    devices_need_password: bool = False
    allow_air_gap: bool = False
    allow_ephemeral: bool = False
    channels: list[str] = ["stable"]
    reference: str | None = None
    email: str | None = None
    subscription: bool = False
    trial: bool = False
    pending_trial: str | None = Field(None, description="A trial's length, until it starts")
    seats_used: int
    unreturned_leases: int
    unreturned_by_cause: dict[str, int] = {}
    abandoned_containers: int = Field(0, description="Those that never returned their seats")
    created_at: datetime


class LicenceWithKey(Licence):
    key: str = Field(description="The service does not store it")


class _ModelReview(BaseModel):
    models_removed: list[str] = Field([], description="The models that this change took away")
    unknown_models: list[str] = Field([], description="The names that are no known model's key")


class IssuedLicence(LicenceWithKey, _ModelReview):
    password_link: str | None = None
    password_link_expires_at: datetime | None = None


class AmendedLicence(Licence, _ModelReview):
    switched_off: list[str] = Field(description="The devices that exceeded the seats")


class SubscribedLicence(AmendedLicence):
    applied: bool = Field(description="False if the statement is not the newest, or is a repeat")
    key: str | None = Field(None, description="Only the reply that issues the licence has it")
    enrolment_token: str | None = None
    password_link: str | None = None
    password_link_expires_at: datetime | None = None


class LastRefusal(BaseModel):
    at: datetime
    reason: str
    message: str


class RefusedDevice(BaseModel):
    id: str
    name: str
    last_refusal: LastRefusal


class ShownLicence(Licence):
    refused_devices: list[RefusedDevice] = Field(description="Those that are not among its devices")


class PasswordReset(Licence):
    """The last three keys come with `disconnect`."""

    disconnected: int | None = Field(None, description="The number of devices")
    revoked_tokens: list[str] | None = None
    air_gapped: list[str] | None = Field(None, description="The devices that still hold seats")


class PasswordLink(PasswordReset):
    password_link: str
    password_link_expires_at: datetime


class LicencePage(BaseModel):
    licences: list[Licence]
    next: str | None = Field(description=_NEXT)


class Device(BaseModel):
    id: str
    name: str
    system: str
    enabled: bool
    last_seen: datetime
    holds_seat: bool
    runs_until: datetime | None
    offline_until: datetime | None
    activated: bool
    versions: dict[str, Any] | None
    ephemeral: bool = False
    stale_copies: int = Field(0, description="Leases that its clones or restored copies hold")


class ListedDevice(Device):
    last_refusal: LastRefusal | None


class DevicePage(BaseModel):
    devices: list[ListedDevice]
    next: str | None = Field(description=_NEXT)


class AirGapLease(BaseModel):
    lease: str = Field(description="The text of the lease file")
    device_id: str
    expires_at: datetime


class Plan(BaseModel):
    name: str
    seats: int | None
    duration: str | None
    trial: bool
    lease: str
    grace: str
    reclaim: bool
    models: list[str]
    devices_need_password: bool
    allow_air_gap: bool = False
    allow_ephemeral: bool = False
    channels: list[str] = ["stable"]


class SavedPlan(Plan, _ModelReview):
    pass


class PlanList(BaseModel):
    plans: list[Plan]


class AuditEntry(BaseModel):
    id: int
    at: datetime
    licence_id: str | None
    actor: str
    action: str
    detail: dict[str, Any]


class AuditPage(BaseModel):
    entries: list[AuditEntry]


class Event(AuditEntry):
    id: int = Field(json_schema_extra={"format": "int64"})
    reference: str | None


class EventPage(BaseModel):
    events: list[Event]
    next: int = Field(description="Pass it as `after`", json_schema_extra={"format": "int64"})


class VersionCount(BaseModel):
    kind: Literal["veizik", "engine", "model"]
    name: str
    version: str
    devices: int


class VersionsInUse(BaseModel):
    devices: int
    unreported: int
    versions: list[VersionCount]


class Granted(BaseModel):
    lease: dict[str, Any] = Field(description="A signed DSSE envelope, with its certificate")


class Deactivated(BaseModel):
    deactivated: bool
    lease_takes_seat: bool = Field(description="True if too many leases are unreturned")


class Fleet(BaseModel):
    plan: str
    seats: int
    seats_used: int
    unreturned_leases: int
    unreturned_by_cause: dict[str, int]
    devices: list[Device]
    next: str | None = Field(None, description=_NEXT)


class EnrolmentToken(BaseModel):
    name: str
    state: Literal["active", "revoked", "expired", "used up"]
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None
    uses: int
    max_uses: int | None
    ephemeral: bool
    devices: int = Field(description="How many devices have a key that it enrolled")


class EnrolmentTokenList(BaseModel):
    tokens: list[EnrolmentToken]


class CreatedEnrolmentToken(EnrolmentToken):
    token: str = Field(description="The service does not store it")


class RevokedEnrolmentToken(EnrolmentToken):
    switched_off: list[str]


class Download(BaseModel):
    url: str
    expires_in: int = Field(description="Seconds")


class Authority(BaseModel):
    format: int
    authority_key: str
    signing_key: str = Field(description="The fingerprint of the key that signs leases")
