"""These SQL conditions say which devices count against a licence's seats.

A device holds a seat while it is on, and while it has an air-gap lease. If it is ephemeral, or its
licence has `reclaim`, being on counts only until its lease ends. A device that holds no seat but
could still be running has an unreturned lease, and so has each stale copy of a device. A device's
word that it has deleted a lease changes nothing, since a copy can be put back. A licence may have
as many unreturned leases as seats, and at least three. Each further one takes up a seat. An
ephemeral device's never counts.
"""

from typing import Any

import sqlalchemy as sa

from veizik_licensing.daemon.storage.database import CLOCK_SPREAD, Transaction
from veizik_licensing.daemon.storage.schema import copies, devices

Condition = sa.ColumnElement[bool]


def holds_seat(tx: Transaction, reclaim: Condition | bool) -> Condition:
    return (devices.c.enabled & present(tx, reclaim)) | (devices.c.offline_until > tx.now)


def present(tx: Transaction, reclaim: Condition | bool) -> Condition:
    """Select the devices that have not lost their seat by letting their lease end."""
    return ~reclaimable(reclaim) | lasts(tx, devices.c.lease_until)


def reclaimable(reclaim: Condition | bool) -> Condition:
    return devices.c.ephemeral | reclaim


def has_unreturned_lease(tx: Transaction, reclaim: Condition | bool) -> Condition:
    could_run = lasts(tx, devices.c.runs_until) | (devices.c.returned_until > tx.now)
    return ~holds_seat(tx, reclaim) & ~devices.c.ephemeral & could_run


def copy_runs(tx: Transaction) -> Condition:
    return (copies.c.keep_until > tx.now) & (copies.c.last_used <= tx.now + CLOCK_SPREAD)


def count_copies(tx: Transaction, *which: Condition) -> sa.ScalarSelect[int]:
    count = sa.select(sa.func.count()).select_from(copies).where(copy_runs(tx), *which)
    return count.correlate_except(copies).scalar_subquery()


def is_silent_container(tx: Transaction) -> Condition:
    """Select the ephemeral devices whose leases have ended, and that nobody switched off."""
    return devices.c.ephemeral & devices.c.enabled & ~lasts(tx, devices.c.lease_until)


def counts(
    tx: Transaction, licence_id: sa.ColumnElement[str] | str, reclaim: Condition | bool
) -> tuple[sa.ColumnElement[int], ...]:
    """Count a licence's devices and copies, in the order of the fields of `Usage`."""
    unreturned, air_gap = has_unreturned_lease(tx, reclaim), devices.c.returned_until > tx.now
    online = unreturned & ~air_gap
    conditions = (
        holds_seat(tx, reclaim),
        is_silent_container(tx),
        online & ~devices.c.enabled & devices.c.switched_off,
        online & ~devices.c.enabled & ~devices.c.switched_off,
        online & devices.c.enabled,
        unreturned & air_gap,
    )
    stale = count_copies(tx, copies.c.licence_id == licence_id)
    return (*(sa.func.count().filter(condition) for condition in conditions), stale)


def lasts(tx: Transaction, end: sa.ColumnElement[int]) -> Condition:
    return (end > tx.now) & ~misdated(tx.now)


def seen_at(now: int | sa.BindParameter[int]) -> dict[str, Any]:
    """Return the values that record a device's visit, and that end its misdated leases."""
    ends = devices.c["lease_until", "runs_until"]
    return {"last_seen": now, **{it.name: sa.case((misdated(now), 0), else_=it) for it in ends}}


def later(column: sa.ColumnElement[int], value: int | sa.ColumnElement[int]) -> sa.Case[Any]:
    return sa.case((column > value, column), else_=value)


def misdated(now: int | sa.BindParameter[int]) -> Condition:
    """Select the devices that were last seen while the service's clock was ahead.

    A device runs only for its lease's length, whatever the dates, so those dates hold no seat.
    """
    return devices.c.last_seen - CLOCK_SPREAD > now
