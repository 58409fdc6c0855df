"""The feed of events is the audit log, in an order that a cursor can follow without missing any.

On PostgreSQL, an audit entry can be committed after one with a higher id, so those ids are no
cursor. An entry gets its event id later, once it is committed, from one transaction at a time.
"""

import json
from typing import Any

import sqlalchemy as sa

from veizik_base.errors import UsageError
from veizik_base.times import iso_time
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.storage.database import CLOCK_SPREAD, Transaction, setting
from veizik_licensing.daemon.storage.schema import audit, licences, settings
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.standing import EXPIRY_NOTICE

_LAST_ID = "last event"
_MAX_EVENTS_A_SECOND = 10_000


def read(service: Service, after: int, limit: int) -> dict[str, Any]:
    """Return the first `limit` events after the cursor `after`, and the cursor to pass next."""
    announce_ends(service)
    with service.reading() as tx:
        waiting = tx.db.scalar(_unnumbered(1)) is not None
    if waiting:
        with service.writing("service") as tx:
            _number(tx, limit)
    shown = audit.c["at", "action", "licence_id", "actor", "detail"]
    query = (
        sa.select(audit.c.event_id.label("id"), *shown, licences.c.reference)
        .outerjoin_from(audit, licences, audit.c.licence_id == licences.c.id)
        .where(audit.c.event_id > after)
        .order_by(audit.c.event_id)
    )
    with service.reading() as tx:
        if after > int(setting(tx.db, _LAST_ID) or 0):
            raise UsageError("This service never gave out that cursor.", "Start again from 0.")
        rows = tx.db.execute(query.limit(limit)).all()
    return {"events": [entry_as_json(row) for row in rows], "next": rows[-1].id if rows else after}


def entry_as_json(row: sa.Row[*tuple[Any, ...]]) -> dict[str, Any]:
    return {**row._asdict(), "at": iso_time(row.at), "detail": json.loads(row.detail)}


def announce_ends(service: Service) -> None:
    """Record that licences expire soon or have expired, once for each licence and end date."""
    column = licences.c
    _undo_early_marks(service, column.announced_soon, EXPIRY_NOTICE)
    _undo_early_marks(service, column.announced_expired, 0)
    with service.reading() as tx:
        lapsed = ~column.subscription | (column.expires_at + column.grace_seconds <= tx.now)
        near = sa.select(licences).where(column.status != "revoked", lapsed)
        unannounced = sa.case(
            (column.expires_at <= tx.now, column.announced_expired), else_=column.announced_soon
        ).is_distinct_from(column.expires_at)
        rows = tx.db.execute(near.where(column.expires_at <= tx.now + EXPIRY_NOTICE, unannounced))
        due = [it for it in map(Licence.from_row, rows) if it.terms.ends_soon(tx.now)]
    for licence in due:
        with service.writing("service") as tx:
            if not announce_if_expired(tx, licence):
                _announce(tx, licence, "licence.expires_soon", column.announced_soon)


def announce_if_expired(tx: Transaction, licence: Licence) -> bool:
    """Return whether the licence's end has passed, and record that if it is news."""
    expired = licence.terms.stops_at <= tx.now
    if expired:
        _announce(tx, licence, "licence.expired", licences.c.announced_expired)
    return expired


def skip_ahead(tx: Transaction) -> None:
    """Number a restored database's new events above any cursor given out since its backup."""
    tx.put(
        settings, name=_LAST_ID, value=str(max(_lock_last_id(tx), tx.now * _MAX_EVENTS_A_SECOND))
    )


def _announce(tx: Transaction, licence: Licence, action: str, announced: sa.Column[Any]) -> None:
    """Record the event, unless another replica has done so or the end has just been changed."""
    end = licence.terms.expires_at
    same = (licences.c.id == licence.id) & (licences.c.expires_at == end)
    mark = sa.update(licences).where(same, announced.is_distinct_from(end)).values({announced: end})
    if tx.db.execute(mark).rowcount:
        detail = {"expires_at": iso_time(end), "trial": bool(licence.terms.trial_seconds)}
        Transaction(tx.db, tx.now, "service").audit(action, licence.id, **detail)


def _undo_early_marks(service: Service, announced: sa.Column[Any], notice: int) -> None:
    """Forget what was announced while the clock was ahead, so that it is announced when due."""
    with service.reading() as tx:
        end = licences.c.expires_at
        early = (announced == end) & (end > tx.now + notice + CLOCK_SPREAD)
        found = tx.db.scalars(sa.select(licences.c.id).where(early)).all()
    for licence_id in found:
        with service.writing("service") as tx:
            undo = sa.update(licences).values({announced: None})
            tx.db.execute(undo.where(licences.c.id == licence_id, early))


def _unnumbered(limit: int) -> sa.Select[int]:
    return sa.select(audit.c.id).where(audit.c.event_id.is_(None)).order_by(audit.c.id).limit(limit)


def _number(tx: Transaction, limit: int) -> None:
    last = _lock_last_id(tx)
    entries = tx.db.scalars(_unnumbered(limit)).all()
    if entries:
        give = sa.update(audit).where(audit.c.id == sa.bindparam("entry"))
        numbered = [{"entry": it, "event_id": n} for n, it in enumerate(entries, last + 1)]
        tx.db.execute(give, numbered)
        tx.put(settings, name=_LAST_ID, value=str(last + len(entries)))


def _lock_last_id(tx: Transaction) -> int:
    tx.insert_new(settings, name=_LAST_ID, value="0")
    return int(setting(tx.db, _LAST_ID, lock=True))
