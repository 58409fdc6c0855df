"""Forgets the devices that lose their seats by stopping: ephemeral ones, and reclaimed ones.

An ephemeral device, such as a container, has a short lease. Its row is kept while it could be
running, so that it finds its key after an outage of the service and needs no token then.
"""

import sqlalchemy as sa

from veizik_base.times import DAY, HOUR, MINUTE
from veizik_licensing.daemon.seating import holding
from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.storage.schema import devices, licences
from veizik_licensing.daemon.terms.licences import Licence

MAX_LEASE_SECONDS = 5 * MINUTE
GRACE_SECONDS = 12 * HOUR
_FORGET_RECLAIMED_AFTER = 30 * DAY


def licences_to_sweep(tx: Transaction) -> list[str]:
    """Return the ids of the licences that have an ephemeral device with an ended lease."""
    return list(tx.db.scalars(sa.select(devices.c.licence_id).where(_ended(tx)).distinct()))


def forget_stopped(tx: Transaction, licence: Licence) -> None:
    """Delete the ephemeral devices whose grace is over. The licence must be locked.

    No more devices than seats can be waiting out an outage. So only that many with ended leases are
    kept, which bounds the rows that a crash loop leaves.
    """
    ended = (devices.c.licence_id == licence.id) & _ended(tx)
    # A visit that is dated in the future would keep its row until then, in place of a live one.
    redated = sa.update(devices).values(holding.seen_at(tx.now))
    tx.db.execute(redated.where(ended, holding.misdated(tx.now)))
    newest_first = sa.select(devices.c.id).where(ended).order_by(devices.c.last_seen.desc())
    surplus = devices.c.id.in_(newest_first.offset(licence.terms.seats))
    over = (devices.c.runs_until <= tx.now) & (devices.c.last_seen <= tx.now - GRACE_SECONDS)
    forget = sa.delete(devices).where(ended, surplus | over).returning(devices.c.enabled)
    if abandoned := sum(tx.db.scalars(forget)):
        total = licences.c.abandoned_containers + abandoned
        this_licence = sa.update(licences).where(licences.c.id == licence.id)
        tx.db.execute(this_licence.values(abandoned_containers=total))


def forget_reclaimed(tx: Transaction) -> None:
    reclaiming = devices.c.licence_id.in_(sa.select(licences.c.id).where(licences.c.reclaim))
    ends = devices.c["last_seen", "runs_until", "offline_until", "returned_until"]
    long_ago = (end < tx.now - _FORGET_RECLAIMED_AFTER for end in ends)
    tx.db.execute(sa.delete(devices).where(reclaiming, *long_ago))


def _ended(tx: Transaction) -> sa.ColumnElement[bool]:
    return devices.c.ephemeral & ~holding.lasts(tx, devices.c.lease_until)
