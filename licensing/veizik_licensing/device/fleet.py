"""Manages a licence's devices and enrolment tokens, as the owner or as a device that may."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from veizik_base.errors import UsageError
from veizik_base.fields import Fields
from veizik_base.schema import Schema
from veizik_base.times import parse_expiry
from veizik_licensing.device.client import Client
from veizik_manifests.keys import PrivateKey

# A request is made with this device's key, or with the licence's key and password.
Credentials = PrivateKey | tuple[str, str]
_TOKENS = "/v1/enrolment-tokens"


@dataclass(frozen=True, kw_only=True)
class ListedDevice:
    """One device of a licence, as the daemon lists it."""

    id: str
    name: str
    system: str
    enabled: bool
    holds_seat: bool
    last_seen: int
    runs_until: int | None
    offline_until: int | None
    activated: bool = True
    ephemeral: bool = False
    versions: dict[str, Any] | None = None  # of veizik, the engine and the models, if reported

    @classmethod
    def read(cls, fields: Fields) -> ListedDevice:
        def time(key: str) -> int | None:
            try:
                return parse_expiry(fields.text(key, "never"), 0)
            except UsageError:
                fields.fail(f"'{key}' is not a time")

        return cls(
            id=fields.text("id"),
            name=fields.text("name"),
            system=fields.text("system"),
            enabled=fields.flag("enabled"),
            holds_seat=fields.flag("holds_seat"),
            last_seen=time("last_seen") or 0,
            runs_until=time("runs_until"),
            offline_until=time("offline_until"),
            activated=fields.flag("activated", True),
            ephemeral=fields.flag("ephemeral", False),
            versions=fields.child("versions").raw if fields.has("versions") else None,
        )


@dataclass(frozen=True)
class Fleet:
    plan: str
    seats: int
    seats_used: int
    devices: list[ListedDevice]

    @classmethod
    def read(cls, fields: Fields) -> Fleet:
        devices = [ListedDevice.read(entry) for entry in fields.children("devices")]
        return cls(
            fields.text("plan"), fields.integer("seats"), fields.integer("seats_used"), devices
        )


def list_devices(client: Client, credentials: Credentials) -> Fleet:
    devices: list[ListedDevice] = []
    after = ""
    while True:
        page = _call(client, credentials, "GET", "/v1/devices", params={"after": after})
        fleet = Fleet.read(page)
        devices += fleet.devices
        after = page.text("next", "")
        if not after:
            return replace(fleet, devices=devices)


def switch_device(client: Client, credentials: Credentials, reference: str, on: bool) -> Fleet:
    """Switch one device on or off, and return a fleet that lists only that device."""
    body = {"device": reference, "enabled": on}
    return Fleet.read(_call(client, credentials, "POST", "/v1/devices/switch", json=body))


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


@dataclass(frozen=True)
class EnrolmentTokens:
    client: Client
    credentials: tuple[str, str] = field(repr=False)

    def create(
        self, name: str, *, uses: int | None, expires: str, ephemeral: bool
    ) -> tuple[str, EnrolmentToken]:
        """Make a token, and return its text with its summary."""
        body = {"name": name, "uses": uses, "expires": expires, "ephemeral": ephemeral}
        made = _call(self.client, self.credentials, "POST", _TOKENS, json=body)
        return made.text("token"), EnrolmentToken.read(made)

    def all(self) -> list[EnrolmentToken]:
        listed = _call(self.client, self.credentials, "GET", _TOKENS)
        return [EnrolmentToken.read(entry) for entry in listed.children("tokens")]

    def revoke(self, name: str, *, devices: bool) -> tuple[EnrolmentToken, tuple[str, ...]]:
        """Revoke a token, and return its summary with the ids of the devices switched off."""
        body = {"name": name, "devices": devices}
        done = _call(self.client, self.credentials, "POST", f"{_TOKENS}/revoke", json=body)
        return EnrolmentToken.read(done), done.texts("switched_off")


def _call(
    client: Client, credentials: Credentials, method: str, path: str, **options: Any
) -> Fields:
    if isinstance(credentials, tuple):
        # requests would encode text as Latin-1.
        pair = tuple(part.encode() for part in credentials)
        return client.call(method, path, auth=pair, **options)
    return client.call(method, path, credentials, **options)
