"""Keeps each device's last refusal, so that support can tell a customer why."""

from typing import Any

import sqlalchemy as sa

from veizik_base.times import DAY, iso_time
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.storage.schema import devices, refusals

_KEPT_SECONDS = 90 * DAY
_MAX_UNLISTED = 100  # A refused container has a new id at each start.
_UNLISTED = ~sa.exists().where(
    devices.c.licence_id == refusals.c.licence_id, devices.c.id == refusals.c.device_id
)


def record(tx: Transaction, why: Problem, licence_id: str, device_id: str, name: str = "") -> None:
    """Replace the device's last refusal. `name` is given if the device asked to activate."""
    message = why.message.partition("\n")[0].removesuffix(":")
    row = {"licence_id": licence_id, "device_id": device_id, "name": name, "at": tx.now}
    tx.put(refusals, **row, reason=why.code, message=message, keep_until=tx.now + _KEPT_SECONDS)
    if name:
        others = [it["id"] for it in unlisted(tx, licence_id) if it["id"] != device_id]
        oldest = refusals.c.device_id.in_(others[: 1 - _MAX_UNLISTED])
        tx.db.execute(sa.delete(refusals).where(refusals.c.licence_id == licence_id, oldest))


def of_devices(tx: Transaction, licence_id: str, first: str, last: str) -> dict[str, Any]:
    """Return the last refusals of the devices with ids from `first` to `last`, by id."""
    rows = _read(tx, licence_id, refusals.c.device_id.between(first, last))
    return {row["id"]: row["last_refusal"] for row in rows}


def unlisted(tx: Transaction, licence_id: str) -> list[dict[str, Any]]:
    """Return the devices that were refused and are not among the licence's own, oldest first."""
    return _read(tx, licence_id, _UNLISTED)


def _read(tx: Transaction, licence_id: str, which: sa.ColumnElement[bool]) -> list[dict[str, Any]]:
    query = sa.select(refusals).where(refusals.c.licence_id == licence_id, which)
    return [
        {
            "id": row.device_id,
            "name": row.name,
            "last_refusal": {"at": iso_time(row.at), "reason": row.reason, "message": row.message},
        }
        for row in tx.db.execute(query.order_by(refusals.c.at, refusals.c.device_id))
    ]
