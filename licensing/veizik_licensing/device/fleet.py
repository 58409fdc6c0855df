"""Manages a licence's devices and enrolment tokens, as the owner or as a device that may."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from veizik_base.schema import Natural, Schema
from veizik_licensing.device.client import Client
from veizik_manifests.keys import PrivateKey

# A request is made with this device's key, or with the licence's key and password.
Credentials = PrivateKey | tuple[str, str]
_T = TypeVar("_T")
_TOKENS = "/v1/enrolment-tokens"


class ListedDevice(Schema, frozen=True, kw_only=True):
    id: str
    name: str
    system: str
    enabled: bool
    holds_seat: bool
    last_seen: datetime
    runs_until: datetime | None = None
    offline_until: datetime | None = None
    activated: bool = True
    ephemeral: bool = False
    stale_copies: int = 0
    versions: dict[str, Any] | None = None  # of veizik, the engine and the models, if reported


class Fleet(Schema, frozen=True):
    plan: str
    seats: Natural
    seats_used: Natural
    devices: list[ListedDevice]
    unreturned_by_cause: dict[str, int] = msgspec.field(default_factory=dict)
    next: str = ""  # the id after which the next page starts


def list_devices(client: Client, credentials: Credentials) -> Fleet:
    fleet = _ask(client, credentials, Fleet, "GET", "/v1/devices")
    while fleet.next:
        page = _ask(client, credentials, Fleet, "GET", "/v1/devices", params={"after": fleet.next})
        fleet = replace(page, devices=fleet.devices + page.devices)
    return fleet


def switch_device(client: Client, credentials: Credentials, reference: str, on: bool) -> Fleet:
    """Switch one device on or off, and return a fleet that lists only that device."""
    body = {"device": reference, "enabled": on}
    return _ask(client, credentials, Fleet, "POST", "/v1/devices/switch", json=body)


class EnrolmentToken(Schema, frozen=True, kw_only=True):
    """A token as the daemon lists it, without its text. Its times are in ISO 8601."""

    name: str
    state: str  # active, revoked, expired or used up
    uses: int
    max_uses: int | None = None
    devices: int
    ephemeral: bool
    created_at: str
    expires_at: str | None = None
    revoked_at: str | None = None


class NewToken(EnrolmentToken, frozen=True, kw_only=True):
    token: str


class RevokedToken(EnrolmentToken, frozen=True, kw_only=True):
    switched_off: tuple[str, ...]  # the ids of devices


class _TokenList(Schema, frozen=True):
    tokens: list[EnrolmentToken]


@dataclass(frozen=True)
class EnrolmentTokens:
    client: Client
    credentials: tuple[str, str] = field(repr=False)

    def create(self, name: str, *, uses: int | None, expires: str, ephemeral: bool) -> NewToken:
        body = {"name": name, "uses": uses, "expires": expires, "ephemeral": ephemeral}
        return _ask(self.client, self.credentials, NewToken, "POST", _TOKENS, json=body)

    def all(self) -> list[EnrolmentToken]:
        return _ask(self.client, self.credentials, _TokenList, "GET", _TOKENS).tokens

    def revoke(self, name: str, *, devices: bool) -> RevokedToken:
        body, path = {"name": name, "devices": devices}, f"{_TOKENS}/revoke"
        return _ask(self.client, self.credentials, RevokedToken, "POST", path, json=body)


def _ask(
    client: Client, credentials: Credentials, kind: type[_T], method: str, path: str, **options: Any
) -> _T:
    if isinstance(credentials, tuple):
        # requests would encode text as Latin-1.
        pair = tuple(part.encode() for part in credentials)
        return client.ask(kind, method, path, auth=pair, **options)
    return client.ask(kind, method, path, credentials, **options)
