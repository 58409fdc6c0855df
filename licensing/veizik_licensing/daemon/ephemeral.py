"""An ephemeral device, such as a container, has a short lease and is forgotten once it stops.

Its row is kept while it could be running, so that it finds its key after an outage of the service
and needs no token then.
"""

import sqlalchemy as sa

from veizik_base.times import HOUR, MINUTE
from veizik_licensing.daemon import holding
from veizik_licensing.daemon.database import Transaction
from veizik_licensing.daemon.licences import Licence
from veizik_licensing.daemon.schema import devices

MAX_LEASE_SECONDS = 5 * MINUTE
GRACE_SECONDS = 12 * HOUR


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
    tx.db.execute(sa.delete(devices).where(ended, surplus | over))


def _ended(tx: Transaction) -> sa.ColumnElement[bool]:
    return devices.c.ephemeral & ~holding.lasts(tx, devices.c.lease_until)
