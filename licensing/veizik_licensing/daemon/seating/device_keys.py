"""Keeps the keys of each device. Every account on a machine has its own, and they share a seat."""

from dataclasses import dataclass

import sqlalchemy as sa

from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.seating import seats
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.storage.database import CLOCK_SPREAD, Transaction
from veizik_licensing.daemon.storage.schema import device_keys, devices
from veizik_licensing.daemon.terms import licences
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.protocol import Description

KEYS_PER_SEAT = 4


@dataclass(frozen=True, kw_only=True)
class KeyHolder:
    """The device that a key belongs to, with its licence."""

    licence: Licence
    device_id: str
    enabled: bool
    versions: str
    ephemeral: bool
    enrolled_with: str | None  # The name of an enrolment token, unless the owner approved the key.

    @property
    def may_manage(self) -> bool:
        """Whether this key may list and switch the licence's devices."""
        return self.enrolled_with is None and not self.licence.terms.devices_need_password


# Renewal is nearly all of the load, so its statements are built once.
_HOLDER = (
    sa.select(
        schema.licences,
        *device_keys.c["device_id", "enrolled_with"],
        *devices.c["enabled", "versions", "ephemeral"],
    )
    .select_from(device_keys.join(devices).join(schema.licences))
    .where(device_keys.c.thumbprint == sa.bindparam("key"))
)
_EXTEND = (
    sa.update(device_keys)
    .where(device_keys.c.thumbprint == sa.bindparam("key"))
    .values(last_used=sa.bindparam("now"), runs_until=sa.bindparam("ends"))
)


def holder_of(tx: Transaction, thumbprint: str) -> KeyHolder | None:
    row = tx.db.execute(_HOLDER, {"key": thumbprint}).first()
    if row is None:
        return None
    return KeyHolder(
        licence=Licence.from_row(row),
        device_id=row.device_id,
        enabled=row.enabled,
        versions=row.versions,
        ephemeral=row.ephemeral,
        enrolled_with=row.enrolled_with,
    )


def require_holder(tx: Transaction, thumbprint: str, *, lock: bool = False) -> KeyHolder:
    """Return the key's device, locking its licence if asked. Raises `Problem` if unknown."""
    holder = holder_of(tx, thumbprint)
    if holder and lock:
        licences.find(tx, holder.licence.id, lock=True)
        holder = holder_of(tx, thumbprint)
    if holder is None:
        message = "The licence service does not know this device's key."
        raise Problem(401, "unknown_device", message, "Run `veizik activate`.")
    tx.take_turn(holder.licence.id)
    return holder


def of_device(licence_id: str, device_id: str) -> sa.ColumnElement[bool]:
    return (device_keys.c.licence_id == licence_id) & (device_keys.c.device_id == device_id)


def register(
    tx: Transaction,
    licence_id: str,
    device: Description,
    thumbprint: str,
    enrolled_with: str | None,
) -> None:
    key = {"thumbprint": thumbprint, "licence_id": licence_id, "device_id": device.id}
    origin = {"enrolled_with": enrolled_with, "host": device.name}
    if not tx.insert_new(device_keys, **key, **origin, last_used=tx.now, runs_until=0):
        this_key = device_keys.c.thumbprint == thumbprint
        tx.db.execute(sa.update(device_keys).where(this_key).values(origin))


def drop_enrolled_if_off(tx: Transaction, licence_id: str, device_id: str) -> None:
    """Drop a switched-off device's enrolled keys, which would work again once it was activated."""
    this_device = seats.is_device(licence_id, device_id)
    if tx.db.scalar(sa.select(devices.c.switched_off).where(this_device)):
        enrolled = device_keys.c.enrolled_with.is_not(None)
        tx.db.execute(sa.delete(device_keys).where(of_device(licence_id, device_id), enrolled))


def record_lease(tx: Transaction, thumbprint: str, ends: int) -> None:
    tx.db.execute(_EXTEND, {"key": thumbprint, "now": tx.now, "ends": ends})


def remove(tx: Transaction, holder: KeyHolder, thumbprint: str, *, for_all: bool) -> None:
    """Remove a key, and free its seat unless another key has a lease on it.

    With `for_all`, the seat is freed even then. An enrolled key never frees another key's seat.
    """
    licence_id, device_id = holder.licence.id, holder.device_id
    tx.db.execute(sa.delete(device_keys).where(device_keys.c.thumbprint == thumbprint))
    others = sa.exists().where(of_device(licence_id, device_id))
    if holder.enrolled_with is None:
        dated = device_keys.c.last_used <= tx.now + CLOCK_SPREAD
        others = others.where(sa.false() if for_all else dated, device_keys.c.runs_until > tx.now)
    if tx.db.scalar(sa.select(others)):
        return
    if holder.ephemeral:
        this_device = seats.is_device(licence_id, device_id)
        tx.db.execute(sa.delete(devices).where(this_device, ~devices.c.switched_off))
    else:
        seats.update(tx, licence_id, device_id, enabled=False)
        tx.audit("device.deactivated", licence_id, device=device_id)
