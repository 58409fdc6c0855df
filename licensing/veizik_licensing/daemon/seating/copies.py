"""Tells a device's renewal from its copy's, and counts the leases that copies leave running.

A key's row names the request that got its last lease, and the next request must follow from that
one. If it does not, the device's state was cloned or restored, and the last lease may still be
running elsewhere. That lease then moves to `copies`, where it counts as unreturned until it ends,
or until its own holder renews it.
"""

import secrets
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from veizik_base.times import DAY
from veizik_licensing.daemon.problems import Denied
from veizik_licensing.daemon.seating import device_keys, holding, seats
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.storage.database import CLOCK_SPREAD, Transaction
from veizik_licensing.daemon.storage.limits import Limit
from veizik_licensing.daemon.storage.schema import copies
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.protocol import Description, Sequence

_KEYS = schema.device_keys.c
_COPIED = ("licence_id", "device_id", "series", "attempt", "last_used")


def _follows(table: sa.Table) -> holding.Condition:
    """Select the leases that the bound request renews, or is another attempt to get.

    That may be an earlier attempt, which a stalled replica or proxy has held up.
    """
    retry = (table.c.series == sa.bindparam("own")) & (table.c.attempt != sa.bindparam("number"))
    return retry | (table.c.series == sa.bindparam("previous"))


# Renewal is nearly all of the load, so its statement is built once.
_ADVANCE = (
    sa.update(schema.device_keys)
    .where(_KEYS.thumbprint == sa.bindparam("key"))
    .where((_KEYS.series == "") | _follows(schema.device_keys))
    .values(series=sa.bindparam("own"), attempt=sa.bindparam("number"))
)


def advance(tx: Transaction, thumbprint: str, sequence: Sequence | None) -> bool:
    """Record a request if it follows from the key's last one, and return whether it does.

    The device's row must be locked. A client that sends no sequence is never taken for a copy.
    """
    if sequence is None:
        return True
    return bool(tx.db.execute(_ADVANCE, {"key": thumbprint, **_bound(sequence)}).rowcount)


def admit(
    tx: Transaction, licence: Licence, device_id: str, thumbprint: str, sequence: Sequence | None
) -> Denied | None:
    """Record any request of a key, or return why the licence has no room for its copy.

    The licence and the device's row must be locked.
    """
    if sequence is None or advance(tx, thumbprint, sequence):
        return None
    this_key = _KEYS.thumbprint == thumbprint
    of_device = _of_device(licence.id, device_id)
    known = sa.select(copies.c.id).where(of_device, holding.copy_runs(tx), _follows(copies))
    renewed = tx.db.scalar(known.limit(1), _bound(sequence))
    last = tx.db.execute(sa.select(schema.device_keys).where(this_key)).all()
    if denial := _count(tx, licence, device_id, last, instead_of=renewed):
        return denial
    taken_over = {"series": sequence.series, "attempt": sequence.attempt}
    tx.db.execute(sa.update(schema.device_keys).where(this_key).values(taken_over))
    return None


def drop_surplus_keys(
    tx: Transaction, licence: Licence, device: Description, newest: str
) -> Denied | None:
    """Drop the least recently used keys beyond `KEYS_PER_SEAT`.

    A key from the same host was another account's, or was lost in a reinstall. One from another
    host is a clone's, so its lease goes on counting.
    """
    surplus = (
        sa.select(_KEYS.thumbprint)
        .where(device_keys.of_device(licence.id, device.id), _KEYS.thumbprint != newest)
        .order_by(_KEYS.last_used.desc())
        .offset(device_keys.KEYS_PER_SEAT - 1)
    )
    drop = sa.delete(schema.device_keys).where(_KEYS.thumbprint.in_(surplus))
    dropped = tx.db.execute(drop.returning(schema.device_keys)).all()
    clones = [key for key in dropped if key.host not in ("", device.name)]
    return _count(tx, licence, device.id, clones) if clones else None


def release(tx: Transaction, licence_id: str, device_id: str) -> None:
    tx.db.execute(sa.delete(copies).where(_of_device(licence_id, device_id)))


def _of_device(licence_id: str, device_id: str) -> holding.Condition:
    return (copies.c.licence_id == licence_id) & (copies.c.device_id == device_id)


def _count(
    tx: Transaction,
    licence: Licence,
    device_id: str,
    keys: Iterable[sa.Row[Any]],
    instead_of: str | None = None,
) -> Denied | None:
    """Count the last leases of `keys` as copies, in place of the copy with the id `instead_of`."""
    running = [it for it in keys if it.runs_until > tx.now >= it.last_used - CLOCK_SPREAD]
    others = seats.usage(tx, licence, without=device_id)
    stale = others.stale_copy + len(running) - bool(instead_of)
    after = replace(others, held=others.held + 1, stale_copy=stale)
    # However full the licence is, one restored snapshot never stops a device.
    if running and stale > 1 and after.used > after.seats:
        return Denied(
            "too_many_copies",
            "Copies of this device have leases too, and the licence has no room for another.",
            "On a clone, run `veizik device-id --regenerate`, then activate it. "
            "Otherwise wait for those leases to end, or ask the vendor to release them.",
        )
    tx.db.execute(sa.delete(copies).where(copies.c.id == instead_of))
    for key in running:
        row = {name: key._mapping[name] for name in _COPIED}
        tx.insert_new(copies, **row, id=secrets.token_hex(16), keep_until=key.runs_until)
    if running and Limit("copied", licence.id, device_id, maximum=1, seconds=DAY).is_first(tx):
        tx.audit("device.copied", licence.id, device=device_id)
    return None


def _bound(sequence: Sequence) -> dict[str, object]:
    return {"previous": sequence.previous, "own": sequence.series, "number": sequence.attempt}
