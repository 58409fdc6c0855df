"""Signs and verifies leases and refusals.

Each is a DSSE envelope with one more member, `certificate`: an envelope in which the authority key
vouches for the signing key. A device pins only the authority key, so signing keys can change.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Annotated, Any

from msgspec import Meta, Struct

from veizik_base.errors import NotActivatedError
from veizik_base.hints import Hint, LicenceCommand, ask_vendor, run
from veizik_base.schema import JsonReader, Natural, Schema, canonical_json
from veizik_base.times import LAST_TIME
from veizik_manifests.envelope import Envelope, EnvelopeType
from veizik_manifests.keys import PrivateKey, PublicKey

ACTIVATE = run(LicenceCommand("activate"))
REFRESH = LicenceCommand("activate --refresh")
REQUEST_OFFLINE = LicenceCommand("activate --offline-request FILE")
_RENEW = Hint("Run ", REFRESH, ", or without a network, ", REQUEST_OFFLINE, ".")
_FOR_VENDOR = (
    "licence_",
    "seats_full",
    "too_many_copies",
    "trial_used",
    "model_not_covered",
    "channel_not_covered",
    "ephemeral_not_allowed",
    "wrong_credentials",
)


class RevokedKeyError(NotActivatedError):
    """A lease or refusal is signed by a key that the publisher has revoked."""


class OtherAuthorityError(NotActivatedError):
    """A lease or refusal comes from another authority key than the one that is pinned."""


class PrivateName(str):
    """The key of a private model, which only a lease that names it covers."""


class Lease(Schema, frozen=True, kw_only=True):
    """A device's permission to run for a limited time. Its times are on the daemon's clock."""

    device_id: str
    nonce: str  # chosen by the device, which can then tell a fresh answer from a replay
    issued_at: Natural
    expires_at: Natural
    grace_ends_at: Natural
    licence_id: str
    licence_expires_at: Natural | None = None
    owner: str
    plan: str
    seats: Natural
    models: tuple[str, ...] = ()  # empty if every public model is allowed
    extra_models: tuple[str, ...] = ()  # the models that are allowed beside every public model
    # The device adds this to its clock to get the daemon's.
    clock_offset: Annotated[int, Meta(ge=-LAST_TIME)] = 0
    offline: bool = False  # true for an air-gap lease, which is carried in a file
    trial_seconds: Natural = 0  # the length of the trial, if the licence is one
    ephemeral: bool = False  # true for a container's short lease, which it returns at exit
    subscription: bool = False  # true if `licence_expires_at` is a paid date, which grace outlasts
    publisher: str = ""  # the authority key's fingerprint, which signing fills in

    def covers(self, model: str) -> bool:
        named = model in self.models or model in self.extra_models
        return named or not (self.models or isinstance(model, PrivateName))

    @property
    def coverage(self) -> str:
        """The covered models, in words."""
        return ", ".join(self.models or ("every public model", *self.extra_models))


class Refusal(Schema, frozen=True):
    """The daemon's signed answer that a device may not run, and why."""

    device_id: str
    nonce: str
    issued_at: Natural
    plan: str
    reason: str  # an error code, such as `device_off`
    message: str
    hint: str
    publisher: str = ""  # as in a lease
    licence_id: str = ""


def marked_hint(code: str, hint: str) -> str:
    """Mark the daemon's plain hint if only the vendor can help with this error code."""
    return ask_vendor(hint) if code.startswith(_FOR_VENDOR) else hint


class _Certificate(Schema, frozen=True):
    key: PublicKey


class _Certified(Envelope, frozen=True, kw_only=True):
    certificate: Envelope


_READER = JsonReader("The lease", NotActivatedError, ACTIVATE)
_CERTIFICATE = EnvelopeType(
    "signing-key", _Certificate, JsonReader("The lease's signing key", NotActivatedError, ACTIVATE)
)
_LEASE = EnvelopeType("lease", Lease, _READER)
_REFUSAL = EnvelopeType("refusal", Refusal, _READER)


class Signer(Struct, frozen=True):
    """The daemon's signing key, with the certificate that the authority key gave it."""

    key: PrivateKey
    certificate: dict[str, Any]
    publisher: str  # the authority key's fingerprint

    @classmethod
    def certified_by(cls, authority: PrivateKey) -> Signer:
        key = PrivateKey.generate()
        certificate = _CERTIFICATE.sign({"key": PublicKey.of(key).hex}, authority)
        return cls(key, json.loads(certificate), PublicKey.of(authority).fingerprint)

    def is_certified_by(self, authority: PublicKey) -> bool:
        try:
            _CERTIFICATE.open(canonical_json(self.certificate), [authority])
        except NotActivatedError:
            return False
        return True

    def sign(self, statement: Lease | Refusal) -> dict[str, Any]:
        kind = _LEASE if isinstance(statement, Lease) else _REFUSAL
        envelope = kind.sign({**statement.to_json(), "publisher": self.publisher}, self.key)
        return {**json.loads(envelope), "certificate": self.certificate}


def open_statement(
    data: bytes, authority: PublicKey, revoked: Collection[str] = ()
) -> Lease | Refusal:
    """Return the lease or refusal in `data`.

    Raises NotActivatedError unless it is signed by a key that `authority` certified, and
    RevokedKeyError if that key's fingerprint is in `revoked`.
    """
    envelope = _READER.parse(data, _Certified)
    key = _certified_key(envelope.certificate, authority)
    if key.fingerprint in revoked:
        raise RevokedKeyError("The publisher has revoked the key that signed the lease.", _RENEW)
    kind = _REFUSAL if envelope.payload_type == _REFUSAL.payload_type else _LEASE
    statement, _ = kind.open(data, [key])
    if statement.publisher != authority.fingerprint:
        _READER.fail("it names another publisher")
    return statement


def _certified_key(certificate: Envelope, authority: PublicKey) -> PublicKey:
    try:
        return _CERTIFICATE.open(canonical_json(certificate.to_json()), [authority])[0].key
    except NotActivatedError as cause:
        # A key id is not signed, so it only chooses the error.
        if any(each.keyid == authority.fingerprint for each in certificate.signatures):
            raise
        message = "The lease is signed by a key that the publisher has replaced, or never had."
        raise OtherAuthorityError(message, _RENEW) from cause
