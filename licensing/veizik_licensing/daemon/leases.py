"""Device keys and the leases given to them. Rows are locked in one order: licence, device, key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from veizik_licensing.daemon import licences, schema, seats
from veizik_licensing.daemon.database import Work
from veizik_licensing.daemon.licences import Licence
from veizik_licensing.daemon.problems import Denied, unknown_device
from veizik_licensing.daemon.schema import device_keys, devices
from veizik_licensing.lease import Lease, Refusal
from veizik_licensing.protocol import Description

KEYS_PER_SEAT = 4
_CLOCK_NOISE = 5


@dataclass(frozen=True)
class Ask:
    """What a device sends for a lease."""

    thumbprint: str
    nonce: str = ""
    clock: int | None = None


@dataclass(frozen=True)
class Holder:
    """The device that a key belongs to."""

    licence: Licence
    device_id: str
    enabled: bool


def _later(column: sa.ColumnElement[int], value: int | sa.BindParameter[int]) -> sa.Case[Any]:
    return sa.case((column > value, column), else_=value)


# Renewal is nearly all of the load, so its statements are built once.
_HOLDER = (
    sa.select(schema.licences, device_keys.c.device_id, devices.c.enabled)
    .select_from(device_keys.join(devices).join(schema.licences))
    .where(device_keys.c.thumbprint == sa.bindparam("key"))
)
_EXTEND_DEVICE = (
    sa.update(devices)
    .where(devices.c.licence_id == sa.bindparam("licence"), devices.c.id == sa.bindparam("device"))
    .where(devices.c.enabled)
    .values(
        last_seen=sa.bindparam("now"),
        lease_until=_later(devices.c.lease_until, sa.bindparam("expires")),
        runs_until=_later(devices.c.runs_until, sa.bindparam("ends")),
    )
)
_EXTEND_KEY = (
    sa.update(device_keys)
    .where(device_keys.c.thumbprint == sa.bindparam("key"))
    .values(last_used=sa.bindparam("now"), runs_until=sa.bindparam("ends"))
)


def holder_of(work: Work, thumbprint: str) -> Holder | None:
    row = work.db.execute(_HOLDER, {"key": thumbprint}).first()
    return Holder(Licence.of(row), row.device_id, row.enabled) if row else None


def require_holder(work: Work, thumbprint: str, *, lock: bool = False) -> Holder:
    holder = holder_of(work, thumbprint)
    if holder and lock:
        licences.find(work, holder.licence.id, lock=True)
        holder = holder_of(work, thumbprint)
    if holder is None:
        raise unknown_device()
    return holder


def activate(
    work: Work, licence: Licence, device: Description, ask: Ask, offline_seconds: int | None = None
) -> Lease:
    """Seat the device and register its key. The caller has locked `licence`."""
    if bar := licence.bar(work.now):
        raise bar
    earlier = holder_of(work, ask.thumbprint)
    if earlier and (earlier.licence.id, earlier.device_id) != (licence.id, device.id):
        _move_out(work, earlier, ask.thumbprint)
    seats.take(work, licence, device)
    _register(work, licence.id, device.id, ask.thumbprint)
    lease = _lease(work, licence, device.id, ask, offline_seconds)
    _record(work, lease, ask)
    if lease.offline:
        until = _later(devices.c.offline_until, lease.expires_at)
        seats.update(work, licence.id, device.id, offline_until=until)
    work.audit(
        "device.activated", licence.id, device=device.id, name=device.name, offline=lease.offline
    )
    return lease


def renew_in_place(work: Work, holder: Holder, ask: Ask) -> Lease | None:
    """The usual renewal, which changes no seat and so needs no lock on the licence."""
    if holder.licence.terms.reclaim or holder.licence.bar(work.now):
        return None
    lease = _lease(work, holder.licence, holder.device_id, ask)
    return lease if _record(work, lease, ask) else None


def renew(work: Work, ask: Ask) -> Lease | Refusal:
    """A refused device drops its lease, so the lease counts as returned."""
    holder = require_holder(work, ask.thumbprint, lock=True)
    licence = holder.licence
    denial = licence.bar(work.now) or (
        seats.no_room(work, licence, holder.device_id) if holder.enabled else switched_off(holder)
    )
    if denial is None:
        lease = _lease(work, licence, holder.device_id, ask)
        _record(work, lease, ask)
        return lease
    seats.update(work, licence.id, holder.device_id, last_seen=work.now)
    _take_back(work, holder, ask.thumbprint)
    why = (denial.code, denial.message, denial.hint)
    return Refusal(holder.device_id, ask.nonce, work.now, licence.terms.plan, *why)


def deactivate(work: Work, thumbprint: str) -> None:
    holder = require_holder(work, thumbprint, lock=True)
    seats.update(work, holder.licence.id, holder.device_id, enabled=False, last_seen=work.now)
    _take_back(work, holder, thumbprint)
    work.db.execute(sa.delete(device_keys).where(device_keys.c.thumbprint == thumbprint))
    work.audit("device.deactivated", holder.licence.id, device=holder.device_id)


def release(work: Work, licence: Licence, device: seats.Device | None) -> list[str]:
    """Write off every unreturned lease, or all that one device holds, even across an air gap."""
    if device:
        seats.switch(work, licence, device, False)
    released = [device.id] if device else seats.unreturned_ids(work, licence)
    for device_id in released:
        seats.update(work, licence.id, device_id, lease_until=0, runs_until=0, offline_until=0)
        keys = _keys_of(licence.id, device_id)
        work.db.execute(sa.update(device_keys).where(keys).values(runs_until=0))
        work.audit("device.released", licence.id, device=device_id)
    return released


def switched_off(holder: Holder) -> Denied:
    return Denied(
        "device_off",
        "This device is switched off.",
        f"Switch it on with `veizik devices on {holder.device_id} --key KEY --password-stdin`, "
        "or run `veizik activate`.",
    )


def _lease(
    work: Work, licence: Licence, device_id: str, ask: Ask, offline_seconds: int | None = None
) -> Lease:
    terms = licence.terms
    expires = work.now + (offline_seconds or terms.lease_seconds)
    ends = expires + terms.grace_seconds
    last = ends if terms.expires_at is None else terms.expires_at
    offset = 0 if ask.clock is None else work.now - ask.clock
    return Lease(
        device_id=device_id,
        nonce=ask.nonce,
        issued_at=work.now,
        expires_at=min(expires, last),
        grace_ends_at=min(ends, last),
        licence_id=licence.id,
        licence_expires_at=terms.expires_at,
        owner=terms.owner,
        plan=terms.plan,
        seats=terms.seats,
        models=terms.models,
        clock_offset=offset if abs(offset) > _CLOCK_NOISE else 0,
        offline=offline_seconds is not None,
    )


def _record(work: Work, lease: Lease, ask: Ask) -> bool:
    """False if the device is off, even since this transaction read it."""
    times = {"now": work.now, "ends": lease.grace_ends_at}
    device = {"licence": lease.licence_id, "device": lease.device_id, "expires": lease.expires_at}
    if not work.db.execute(_EXTEND_DEVICE, {**device, **times}).rowcount:
        return False
    work.db.execute(_EXTEND_KEY, {"key": ask.thumbprint, **times})
    return True


def _keys_of(licence_id: str, device_id: str) -> sa.ColumnElement[bool]:
    return (device_keys.c.licence_id == licence_id) & (device_keys.c.device_id == device_id)


def _register(work: Work, licence_id: str, device_id: str, thumbprint: str) -> None:
    key = {"thumbprint": thumbprint, "licence_id": licence_id, "device_id": device_id}
    work.insert_new(device_keys, **key, last_used=work.now, runs_until=0)
    surplus = (
        sa.select(device_keys.c.thumbprint)
        .where(_keys_of(licence_id, device_id), device_keys.c.thumbprint != thumbprint)
        .order_by(device_keys.c.last_used.desc())
        .offset(KEYS_PER_SEAT - 1)
    )
    work.db.execute(sa.delete(device_keys).where(device_keys.c.thumbprint.in_(surplus)))


def _take_back(work: Work, holder: Holder, thumbprint: str) -> int:
    """Return when the leases of the device's other keys end."""
    keys = _keys_of(holder.licence.id, holder.device_id)
    others = sa.select(sa.func.max(device_keys.c.runs_until))
    until: int = work.db.scalar(others.where(keys, device_keys.c.thumbprint != thumbprint)) or 0
    seats.update(work, holder.licence.id, holder.device_id, runs_until=until)
    work.db.execute(_EXTEND_KEY, {"key": thumbprint, "now": work.now, "ends": 0})
    return until


def _move_out(work: Work, earlier: Holder, thumbprint: str) -> None:
    """A key that moves to another licence frees its seat, unless others there still use it."""
    if _take_back(work, earlier, thumbprint) <= work.now:
        seats.update(work, earlier.licence.id, earlier.device_id, enabled=False)
        work.audit("device.deactivated", earlier.licence.id, device=earlier.device_id)
    work.db.execute(sa.delete(device_keys).where(device_keys.c.thumbprint == thumbprint))
