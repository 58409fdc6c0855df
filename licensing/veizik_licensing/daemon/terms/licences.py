"""Defines licences and their terms, and stores and finds them."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import sqlalchemy as sa

from veizik_base.errors import UsageError
from veizik_base.hints import ask_vendor
from veizik_base.schema import CHANNEL, STABLE
from veizik_base.times import (
    DAY,
    LAST_TIME,
    format_duration,
    iso_time,
    parse_duration,
    parse_expiry,
    show_time,
)
from veizik_licensing.daemon.problems import Conflict, Denied, NotFound
from veizik_licensing.daemon.storage.database import Transaction, digest
from veizik_licensing.daemon.storage.schema import licences, trial_devices
from veizik_licensing.daemon.terms import search
from veizik_licensing.licence_key import parse_key, plain_symbols
from veizik_licensing.protocol import ALL_PUBLIC, checked_name
from veizik_licensing.standing import notice_seconds
from veizik_manifests.product import UNPRINTABLE

_LISTS = {"models", "channels", "kept_terms"}
_MAX_CHANNELS = 50
MAX_SEATS = 10_000_000
MAX_LEASE = 3660 * DAY
_MAX_MODELS = 200
_MAX_EMAIL = 254
_ID = re.compile("lic_[0-9a-f]{12}")
_NEARLY_A_KEY = re.compile("VZ.{20,30}")  # A shorter one, such as VZ-1042, is a reference.


@dataclass(frozen=True)
class Terms:
    owner: str = ""
    plan: str = "standard"
    seats: int = 1
    expires_at: int | None = None
    lease_seconds: int = 7 * DAY
    grace_seconds: int = 7 * DAY
    reclaim: bool = False
    models: tuple[str, ...] = ()  # Every public model is covered if it is empty or has ALL_PUBLIC.
    devices_need_password: bool = False  # to list or switch other devices
    allow_air_gap: bool = False  # on the owner's pages. The vendor can always answer a request.
    allow_ephemeral: bool = False
    # Those whose private files it may fetch. Empty until an upgraded licence's next download.
    channels: tuple[str, ...] = (STABLE,)
    # Those of the last three that it used before they were terms, and that no plan turns off.
    kept_terms: tuple[str, ...] = ()
    reference: str | None = None  # the vendor's own name for the licence, such as an order number
    trial_seconds: int = 0  # 0 unless the licence is a trial
    trial_pending: bool = False  # True until the first activation sets the trial's end.
    email: str | None = None
    subscription: bool = False  # True once a shop's statements set `expires_at`, the paid date.

    @property
    def named_models(self) -> tuple[str, ...]:
        return tuple(model for model in self.models if model != ALL_PUBLIC)

    @property
    def stops_at(self) -> int:
        """When its devices stop. A subscription's keep their grace, since payments come late."""
        end = LAST_TIME if self.expires_at is None else self.expires_at
        return end + self.grace_seconds if self.subscription else end

    def ends_soon(self, now: int) -> bool:
        """Return whether it is time to warn of the licence's end, or that end has passed."""
        notice = 0 if self.subscription else notice_seconds(self.trial_seconds)
        return self.stops_at - now <= notice

    def changed(self, now: int, changes: Mapping[str, Any]) -> Terms:
        """Return these terms with changes from the command line or the admin API applied.

        A value of None changes nothing. Raises `UsageError` if a term is not valid.
        """
        given = {name: value for name, value in changes.items() if value is not None}
        if "expires" in given:
            given["expires_at"] = parse_expiry(given.pop("expires"), now)
            given["trial_pending"] = False
        for name in ("lease", "grace"):
            if name in given:
                given[f"{name}_seconds"] = parse_duration(given.pop(name), f"The {name}")
        if "channels" in given:
            given["channels"] = _checked_channels(given["channels"])
        # A killed container never returns its lease, so a grace period would keep its seat taken.
        if given.get("reclaim") and not self.reclaim:
            given.setdefault("grace_seconds", 0)
        kept = tuple(name for name in self.kept_terms if name not in given)
        return replace(self, **given, kept_terms=kept)._checked()

    def as_json(self) -> dict[str, Any]:
        return {
            "owner": self.owner,
            "plan": self.plan,
            "seats": self.seats,
            "expires_at": iso_time(self.expires_at),
            "lease": format_duration(self.lease_seconds),
            "grace": format_duration(self.grace_seconds),
            "reclaim": self.reclaim,
            "models": list(self.models),
            "devices_need_password": self.devices_need_password,
            "allow_air_gap": self.allow_air_gap,
            "allow_ephemeral": self.allow_ephemeral,
            "channels": list(self.channels),
            "reference": self.reference,
            "email": self.email,
            "subscription": self.subscription,
            "trial": bool(self.trial_seconds),
            "pending_trial": format_duration(self.trial_seconds) if self.trial_pending else None,
        }

    def as_row(self) -> dict[str, Any]:
        return joined(vars(self))

    def _checked(self) -> Terms:
        if not 1 <= self.seats <= MAX_SEATS:
            raise UsageError(f"A licence has 1 to {MAX_SEATS:,} seats.", "Choose another number.")
        check_lease_length(self.lease_seconds)
        if self.grace_seconds > MAX_LEASE:
            raise UsageError(f"Grace lasts at most {format_duration(MAX_LEASE)}.", "Shorten it.")
        if len(self.models) > _MAX_MODELS or any("," in model for model in self.models):
            raise UsageError(
                f"A plan names at most {_MAX_MODELS} models, with no comma in a name.",
                "Name none to allow every public model.",
            )
        return replace(
            self,
            owner=checked_name(self.owner, "The owner's name"),
            plan=checked_name(self.plan, "The plan's name"),
            models=tuple(dict.fromkeys(checked_name(m, "A model's name") for m in self.models)),
            reference=_checked_reference(self.reference) if self.reference else None,
            email=_checked_email(self.email) if self.email else None,
        )


_TERMS = tuple(field.name for field in fields(Terms))


@dataclass(frozen=True, kw_only=True)
class Licence:
    id: str
    status: str  # active, suspended or revoked
    created_at: int
    terms: Terms
    key_digest: str
    password_hash: str
    abandoned_containers: int

    @classmethod
    def from_row(cls, row: sa.Row[Any]) -> Licence:
        values = row._mapping
        terms = split({name: values[name] for name in _TERMS})
        return cls(
            id=row.id,
            status=row.status,
            created_at=row.created_at,
            terms=Terms(**terms),
            key_digest=row.key_digest,
            password_hash=row.password_hash,
            abandoned_containers=row.abandoned_containers,
        )

    def state(self, now: int) -> str:
        ended = self.terms.expires_at is not None and now >= self.terms.expires_at
        return "expired" if self.status == "active" and ended else self.status

    def denial(self, now: int) -> Denied | None:
        """Return the reason that this licence takes no new device, or None if it is active."""
        state = self.state(now)
        if state == "expired":
            message = f"The licence expired on {show_time(self.terms.expires_at or 0)}."
            return Denied("licence_expired", message, ask_vendor("Ask its vendor to renew it."))
        if state != "active":
            hint = ask_vendor("Contact its vendor.")
            return Denied(f"licence_{state}", f"The licence is {state}.", hint)
        return None

    def renewal_denial(self, now: int) -> Denied | None:
        """Return the reason that this licence's devices must stop, or None if they may run."""
        return None if self.status == "active" and now < self.terms.stops_at else self.denial(now)


def joined(terms: Mapping[str, Any]) -> dict[str, Any]:
    """Return a licence's or a plan's terms as they are stored, with commas in place of lists."""
    return {**terms, **{name: ",".join(terms[name]) for name in _LISTS & {*terms}}}


def split(row: Mapping[str, Any]) -> dict[str, Any]:
    return {**row, **{it: tuple(filter(None, row[it].split(","))) for it in _LISTS & {*row}}}


def check_lease_length(seconds: int) -> None:
    if not 1 <= seconds <= MAX_LEASE:
        raise UsageError(
            f"A lease lasts from 1s to {format_duration(MAX_LEASE)}.", "Choose another length."
        )


def issue(tx: Transaction, terms: Terms, key: str, password_hash: str) -> Licence:
    row = {"id": f"lic_{secrets.token_hex(6)}", "status": "active", "created_at": tx.now}
    row |= {"key_digest": digest(key), "password_hash": password_hash, **terms.as_row()}
    with _unique_reference():
        added = tx.db.execute(sa.insert(licences).returning(licences), row)
    licence = Licence.from_row(added.one())
    search.add(tx.db, [row])
    tx.audit("licence.issued", licence.id, **terms.as_json())
    return licence


def with_key(tx: Transaction, key: str) -> Licence | None:
    row = tx.db.execute(sa.select(licences).where(licences.c.key_digest == digest(key))).first()
    return Licence.from_row(row) if row else None


def find(tx: Transaction, name: str, *, lock: bool = False) -> Licence:
    """Return the licence with this id, key or reference. Raises `NotFound` if there is none.

    Pass `lock` before changing a licence or which devices hold its seats.
    """
    wanted = name.strip().lower()
    if _ID.fullmatch(wanted):
        which = licences.c.id == wanted
    elif _is_key(name):
        which = licences.c.key_digest == digest(parse_key(name))
    else:
        which = has_reference(name)
    if lock:
        tx.take_turn(wanted if _ID.fullmatch(wanted) else find(tx, name).id)
    query = sa.select(licences).where(which)
    row = tx.db.execute(query.with_for_update(key_share=True) if lock else query).first()
    if row is None:
        if _NEARLY_A_KEY.fullmatch(plain_symbols(name)):
            parse_key(name)  # This says how a key is mistyped.
        raise NotFound("There is no such licence.", "Try `veizik licensing list --search TEXT`.")
    return Licence.from_row(row)


def find_by_any_name(tx: Transaction, name: str) -> Licence:
    """Do as `find`, or else return the licence on which the device with that id was last seen."""
    try:
        return find(tx, name)
    except NotFound:
        if seen := search.with_device(tx.db, name):
            return find(tx, max(seen, key=seen.__getitem__))
        raise


def has_reference(text: str) -> sa.ColumnElement[bool]:
    return sa.false() if UNPRINTABLE.search(text) else licences.c.reference == text.strip()


def update(tx: Transaction, licence: Licence, **values: object) -> None:
    with _unique_reference():
        tx.db.execute(sa.update(licences).where(licences.c.id == licence.id).values(values))


def admit_to_trial(tx: Transaction, licence: Licence, device_id: str | None) -> Licence:
    """Return the licence for an activation, with its trial started if it was waiting for one.

    The caller must have locked `licence`. `device_id` is None for an ephemeral device, whose id is
    never seen again. Raises `Denied` if the device has had another trial.
    """
    terms = licence.terms
    if terms.trial_seconds and device_id:
        tx.insert_new(trial_devices, device_id=device_id, licence_id=licence.id)
        first = sa.select(trial_devices.c.licence_id).where(trial_devices.c.device_id == device_id)
        if tx.db.scalar(first) != licence.id:
            message = "This device has already had a trial of the product."
            raise Denied("trial_used", message, ask_vendor("Ask its vendor for a full licence."))
    if not terms.trial_pending:
        return licence
    terms = replace(terms, expires_at=tx.now + terms.trial_seconds, trial_pending=False)
    update(tx, licence, **terms.as_row())
    tx.audit("licence.trial_started", licence.id, expires_at=iso_time(terms.expires_at))
    return replace(licence, terms=terms)


def _checked_channels(names: list[str]) -> tuple[str, ...]:
    """Every device follows the stable channel, so every licence has it."""
    channels = tuple(dict.fromkeys((STABLE, *(name.strip().lower() for name in names))))
    if len(channels) > _MAX_CHANNELS or not all(map(CHANNEL.fullmatch, channels)):
        raise UsageError(
            f"Name up to {_MAX_CHANNELS} channels, each in letters, digits and dashes.",
            "Example: `--channels stable,beta`.",
        )
    return channels


def _is_key(text: str) -> bool:
    try:
        parse_key(text)
    except UsageError:
        return False
    return True


def _checked_reference(text: str) -> str:
    reference = checked_name(text, "A reference")
    if _ID.fullmatch(reference.lower()) or _is_key(reference):
        raise UsageError("A reference can't be a licence's id or key.", "Use the order's number.")
    return reference


def _checked_email(text: str) -> str:
    address = text.strip()
    if len(address) > _MAX_EMAIL or UNPRINTABLE.search(text) or "@" not in address[1:-1]:
        raise UsageError("That is not an e-mail address.", "Give one such as it@example.com.")
    return address


@contextmanager
def _unique_reference() -> Iterator[None]:
    """Explain a broken constraint. The other unique columns are random, so it is the reference."""
    try:
        yield
    except sa.exc.IntegrityError as cause:
        message = "Another licence already has that reference."
        hint = "Look that licence up by the reference, or choose another."
        raise Conflict("reference_taken", message, hint) from cause
