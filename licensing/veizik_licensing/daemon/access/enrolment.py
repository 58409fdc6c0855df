"""An enrolment token lets a device take a seat without the owner's password, and nothing more.

Only a token's hash is stored. Its licence is locked for every change, so a use is never counted
twice.
"""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from veizik_base.errors import UsageError
from veizik_base.hints import ask_vendor
from veizik_base.times import DAY, iso_time, parse_expiry, show_time
from veizik_licensing import protocol
from veizik_licensing.daemon.access.proofs import Proof
from veizik_licensing.daemon.problems import Denied, NotFound, Problem
from veizik_licensing.daemon.seating import device_keys, ephemeral, leases, seats
from veizik_licensing.daemon.seating.leases import DeviceRequest
from veizik_licensing.daemon.seating.occupancy import SeatsFull
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.storage.database import Transaction, digest
from veizik_licensing.daemon.storage.limits import Limit, network_of
from veizik_licensing.daemon.storage.schema import devices, enrolment_tokens
from veizik_licensing.daemon.terms import licences
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.lease import Lease, Refusal

MAX_TOKENS = 1000
MAX_USES = 1_000_000_000
MAX_GUESSES = 100

_KEYS = schema.device_keys.c
_NEW_TOKEN = "Ask the licence's owner for another, from `veizik enrolment create`."


@dataclass(frozen=True, kw_only=True)
class Token:
    """What is known of an enrolment token. Its text is not kept."""

    licence_id: str
    digest: str
    name: str
    created_at: int
    expires_at: int | None
    revoked_at: int | None
    max_uses: int | None
    uses: int
    ephemeral: bool

    def state(self, now: int) -> str:
        """Return "active", "revoked", "expired" or "used up"."""
        if self.revoked_at is not None:
            return "revoked"
        if self.expires_at is not None and now >= self.expires_at:
            return "expired"
        return "used up" if self.max_uses is not None and self.uses >= self.max_uses else "active"

    def as_json(self, now: int) -> dict[str, Any]:
        values = dict(vars(self))
        del values["licence_id"], values["digest"]
        times = {name: iso_time(values[name]) for name in values if name.endswith("_at")}
        return {**values, **times, "state": self.state(now)}


def create(
    tx: Transaction,
    licence: Licence,
    name: str,
    *,
    uses: int | None = None,
    expires: str = protocol.TOKEN_LIFETIME,
    ephemeral: bool = False,
    secret: str = "",
) -> dict[str, Any]:
    """Make a token for a locked licence, and return its summary with its text as `token`.

    `secret` replaces the 32 random hexadecimal digits, so that a form which is sent twice gets the
    same token. Raises `UsageError` if a value is not valid or the name is taken.
    """
    name, expires_at = protocol.checked_name(name, "A token's name"), parse_expiry(expires, tx.now)
    if uses is not None and not 1 <= uses <= MAX_USES:
        raise UsageError(f"A token has 1 to {MAX_USES:,} uses.", "Give no number for no limit.")
    if expires_at is not None and expires_at <= tx.now:
        raise UsageError("That token would already have expired.", "Give a later time.")
    _check_kind(licence, ephemeral)
    text = protocol.parse_token(protocol.new_token(ephemeral=ephemeral, secret=secret))
    if made := _read(tx, enrolment_tokens.c.digest == digest(text)):
        return {"token": text, **_summary(tx, licence, made[0].name)}
    _make_room(tx, licence, name)
    row = {"licence_id": licence.id, "name": name, "digest": digest(text), "created_at": tx.now}
    limits = {"max_uses": uses, "ephemeral": ephemeral}
    tx.db.execute(
        sa.insert(enrolment_tokens), {**row, **limits, "expires_at": expires_at, "uses": 0}
    )
    tx.audit("enrolment.created", licence.id, name=name, expires_at=iso_time(expires_at), **limits)
    return {"token": text, **_summary(tx, licence, name)}


def list_tokens(tx: Transaction, licence: Licence) -> list[dict[str, Any]]:
    """Return a summary of each of the licence's tokens, oldest first.

    Its `devices` is how many devices have a key that the token enrolled.
    """
    query = sa.select(_KEYS.enrolled_with, sa.func.count(_KEYS.device_id.distinct()))
    query = query.where(_KEYS.licence_id == licence.id).group_by(_KEYS.enrolled_with)
    counts = {row[0]: row[1] for row in tx.db.execute(query)}
    tokens = _read(tx, enrolment_tokens.c.licence_id == licence.id)
    return [{**it.as_json(tx.now), "devices": counts.get(it.name, 0)} for it in tokens]


def digests(tx: Transaction, licence: Licence) -> dict[str, str]:
    """Return each token's hash by its name. A name can pass to a later token, and a hash can't."""
    query = sa.select(*enrolment_tokens.c["name", "digest"]).filter_by(licence_id=licence.id)
    return {row.name: row.digest for row in tx.db.execute(query)}


def revoke(
    tx: Transaction, licence: Licence, name: str, *, with_devices: bool = False
) -> dict[str, Any]:
    """Revoke a token of a locked licence. Return its summary, with the devices `switched_off`.

    It can be repeated with `with_devices`. Raises `NotFound` if there is no such token.
    """
    token = _find(tx, licence, name)
    stopped = _stop_devices(tx, licence, token) if with_devices else []
    if token.revoked_at is None:
        _update(tx, licence.id, token.name, revoked_at=tx.now)
        tx.audit("enrolment.revoked", licence.id, name=token.name, switched_off=len(stopped))
    return {**_summary(tx, licence, token.name), "switched_off": stopped}


def enrol(
    service: Service,
    token: Token,
    proof: Proof,
    device: protocol.Description,
    request: DeviceRequest,
    address: str,
) -> Lease | Refusal:
    """Give the device a seat and a lease. Raises `Problem` if the token does not allow that.

    A key that the device already has is only renewed. So a request whose reply was lost can be
    repeated, and spends no second use.
    """
    with service.writing(f"token {token.name} at {address}") as tx:
        licence = licences.find(tx, token.licence_id, lock=True)
        proof.spend(tx)
        _exemption(token.digest, address).count(tx)
        holder = device_keys.holder_of(tx, request.thumbprint)
        if holder and (holder.licence.id, holder.device_id) == (licence.id, device.id):
            return leases.renew(tx, request)
        tx.applicant[:] = licence.id, device.id, device.name
        token = _usable(tx, token.digest)
        _check_kind(licence, token.ephemeral)
        _check_may_join(tx, licence, device.id, token)
        _update(tx, licence.id, token.name, uses=token.uses + 1)
        if token.ephemeral:
            ephemeral.forget_stopped(tx, licence)
        try:
            return leases.activate(
                tx, licence, device, request, enrolled_with=token.name, is_ephemeral=token.ephemeral
            )
        except SeatsFull as full:
            raise full.without_devices() from None


def authenticate(service: Service, text: str, address: str) -> Token:
    """Return the token with this text. Raises `Problem` if it is unknown, or past the limit.

    Only unknown tokens are counted, since a whole fleet may share an address. A token that has
    worked from an address is exempt there, so one misconfigured machine can't lock out the others.
    """
    hashed = digest(protocol.parse_token(text))
    guesses = Limit("tokens from", network_of(address), maximum=MAX_GUESSES)
    with service.reading() as tx:
        if not _exemption(hashed, address).seconds_left(tx):
            guesses.check(tx)
        if found := _read(tx, enrolment_tokens.c.digest == hashed):
            return found[0]
    with service.writing("service") as tx:
        guesses.count(tx)
    raise _wrong_token()


def _exemption(hashed: str, address: str) -> Limit:
    return Limit("known token", hashed, network_of(address), maximum=1, seconds=90 * DAY)


def _usable(tx: Transaction, hashed: str) -> Token:
    """Read the token again under its licence's lock. Raises `Problem` unless it is active."""
    found = _read(tx, enrolment_tokens.c.digest == hashed)
    if not found:
        raise _wrong_token()
    token = found[0]
    reasons = {
        "revoked": f"was revoked on {show_time(token.revoked_at or 0)}",
        "expired": f"expired on {show_time(token.expires_at or 0)}",
        "used up": "has no uses left",
    }
    if reason := reasons.get(token.state(tx.now)):
        message = f"The enrolment token {token.name!r} {reason}."
        raise Problem(403, "token_ended", message, _NEW_TOKEN)
    return token


def _check_kind(licence: Licence, is_ephemeral: bool) -> None:
    if is_ephemeral and not licence.terms.allow_ephemeral:
        message = "This licence does not allow ephemeral tokens."
        raise Denied("ephemeral_not_allowed", message, ask_vendor("Ask its vendor to allow them."))


def _check_may_join(tx: Transaction, licence: Licence, device_id: str, token: Token) -> None:
    """Raise `Problem` if the id is a known device's, which the token may not add a key to.

    It may add one beside its own keys, for a second account or a reimaged machine. It displaces
    only a key whose lease has ended.
    """
    known = tx.db.execute(sa.select(devices).where(seats.is_device(licence.id, device_id))).first()
    if known is None:
        return
    its_keys = sa.select(schema.device_keys).where(device_keys.of_device(licence.id, device_id))
    keys = tx.db.execute(its_keys.order_by(_KEYS.last_used.desc())).all()
    if known.switched_off or (keys and not known.enabled):
        raise Denied(
            "device_off",
            "This device is switched off, and a token can't switch it on.",
            "Ask the licence's owner to switch it on, or to activate it with the password.",
        )
    displaced = keys[device_keys.KEYS_PER_SEAT - 1 :]
    if known.ephemeral != token.ephemeral or any(key.enrolled_with != token.name for key in keys):
        reason = "was activated without this token"
    elif any(key.runs_until > tx.now for key in displaced):
        reason = f"already has {device_keys.KEYS_PER_SEAT} keys in use"
    else:
        return
    raise Problem(
        409,
        "device_exists",
        f"The licence's device with the id {device_id} {reason}.",
        "On a cloned or reimaged machine, run `veizik device-id --regenerate` and enrol again. "
        "For many accounts on one machine, use `veizik activate --system`.",
    )


def _stop_devices(tx: Transaction, licence: Licence, token: Token) -> list[str]:
    """Switch off the token's devices. One that the owner has also approved only loses its keys."""
    in_licence = _KEYS.licence_id == licence.id
    its_own = in_licence & (_KEYS.enrolled_with == token.name)
    approved = sa.select(_KEYS.device_id).where(in_licence, _KEYS.enrolled_with.is_(None))
    tx.db.execute(sa.delete(schema.device_keys).where(its_own, _KEYS.device_id.in_(approved)))
    enrolled = devices.c.id.in_(sa.select(_KEYS.device_id).where(its_own))
    return seats.switch_off_each(tx, licence, enrolled)


def _make_room(tx: Transaction, licence: Licence, name: str) -> None:
    """Delete ended tokens that have no devices, if their name or their place is needed."""
    tokens = list_tokens(tx, licence)
    full = len(tokens) >= MAX_TOKENS
    unused = {it["name"] for it in tokens if it["state"] != "active" and not it["devices"]}
    if name not in unused and any(it["name"] == name for it in tokens):
        raise UsageError(
            f"There is already a token named {name!r}, which is active or has devices.",
            "Choose another name.",
        )
    if full and not unused:
        raise UsageError(
            f"A licence has at most {MAX_TOKENS:,} tokens that are active or have devices.",
            "Revoke one that has no devices.",
        )
    which = enrolment_tokens.c.name.in_(unused if full else [name])
    tx.db.execute(
        sa.delete(enrolment_tokens).where(enrolment_tokens.c.licence_id == licence.id, which)
    )


def _summary(tx: Transaction, licence: Licence, name: str) -> dict[str, Any]:
    return next(it for it in list_tokens(tx, licence) if it["name"] == name)


def _find(tx: Transaction, licence: Licence, name: str) -> Token:
    name, column = protocol.checked_name(name, "A token's name"), enrolment_tokens.c
    if found := _read(tx, (column.licence_id == licence.id) & (column.name == name)):
        return found[0]
    raise NotFound(f"This licence has no token {name!r}.", "`veizik enrolment list` lists them.")


def _read(tx: Transaction, which: sa.ColumnElement[bool]) -> list[Token]:
    column = enrolment_tokens.c
    query = sa.select(enrolment_tokens).where(which)
    rows = tx.db.execute(query.order_by(column.created_at, column.name)).mappings()
    return [Token(**row) for row in rows]


def _update(tx: Transaction, licence_id: str, name: str, **values: object) -> None:
    this_row = (enrolment_tokens.c.licence_id == licence_id) & (enrolment_tokens.c.name == name)
    tx.db.execute(sa.update(enrolment_tokens).where(this_row).values(values))


def _wrong_token() -> Problem:
    message = "The licence service does not know this enrolment token."
    return Problem(401, "wrong_token", message, f"Check the token's file. {_NEW_TOKEN}")
