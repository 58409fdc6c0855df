"""A subscription's licence follows the newest statement that its shop has made.

Each statement is complete, and all statements have one order. So the licence depends neither on
the order in which they arrive, nor on how often.
"""

import json
from dataclasses import replace
from typing import Any, Literal

import sqlalchemy as sa

from veizik_base.errors import UsageError
from veizik_base.schema import JsonReader, Schema
from veizik_base.times import DAY, show_time
from veizik_licensing.daemon import stock, vendor
from veizik_licensing.daemon.access import enrolment, owners, password_links
from veizik_licensing.daemon.seating import seats
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.storage.database import CLOCK_SPREAD, Transaction
from veizik_licensing.daemon.terms import licences, plans
from veizik_licensing.daemon.terms.licences import Licence, Terms
from veizik_licensing.licence_key import new_key

_ACTOR = "subscription"  # the actor that fits devices to the seats, and the enrolment token's name


class Statement(Schema, frozen=True, kw_only=True):
    format: int = 1
    as_of: float
    paid_until: int
    status: Literal["active", "suspended"]
    seats: int | None = None
    trial: bool
    plan: str
    owner: str
    email: str | None = None

    @property
    def rank(self) -> tuple[object, ...]:
        """The later statement wins. Of two at one time, the better one for the customer does."""
        worth = (self.paid_until, self.status == "active", self.seats or 0, not self.trial)
        return self.as_of, *worth, self.plan, self.owner, self.email or ""


def accept(
    tx: Transaction, reference: str, stated: Statement, *, link_url: str | None, token: bool
) -> dict[str, Any]:
    """Issue or change the licence that has this reference, and return its summary.

    A new licence comes with its key, and with a password link if `link_url` is the service's
    address. Raises `Conflict` if another transaction has just issued it.
    """
    if stated.as_of > tx.now + DAY:  # No true statement could replace it until then.
        hint = f"Give the time of the shop's event. It is now {show_time(tx.now)}."
        raise UsageError("`as_of` is in the future.", hint)
    column, this_licence = schema.licences.c, licences.has_reference(reference)
    licence_id = tx.db.scalar(sa.select(column.id).where(this_licence))
    reply: dict[str, Any] = {"applied": False, "switched_off": []}
    if licence_id is None:
        reply["key"], last = new_key(), None
        terms = _terms(tx, Terms(reference=reference, plan=""), stated, None)
        licence = licences.issue(tx, terms, reply["key"], owners.unknown_password())
        if link_url:
            reply |= password_links.create(tx, licence.id, link_url)
    else:
        licence = licences.find(tx, licence_id, lock=True)
        stored = tx.db.scalar(sa.select(column.statement).where(column.id == licence_id))
        reader = JsonReader("The subscription's last statement")
        last = reader.parse(stored, Statement, newest=1) if stored else None
    before = licence.terms.models
    if licence.status != "revoked":
        if last is None or stated.rank > last.rank:
            reply |= {"applied": True, "switched_off": _apply(tx, licence, stated, last)}
        if token and all(it["name"] != _ACTOR for it in enrolment.list_tokens(tx, licence)):
            made = enrolment.create(tx, licence, _ACTOR, expires="never")
            reply["enrolment_token"] = made["token"]
    licence = licences.find(tx, licence.id)
    return vendor.summary(tx, licence) | reply | stock.review(tx, before, licence.terms.models)


def _apply(
    tx: Transaction, licence: Licence, stated: Statement, last: Statement | None
) -> list[str]:
    """Make the licence as stated, and return the ids of the devices that exceed its seats."""
    after = vendor.change_terms(tx, licence, _terms(tx, licence.terms, stated, last))
    licences.update(tx, licence, statement=json.dumps(stated.to_json()))
    vendor.set_status(tx, licence.id, stated.status)
    tx = replace(tx, actor=_ACTOR)
    if after.terms.seats > licence.terms.seats:
        _undo_cuts(tx, after, since=int(stated.as_of) - CLOCK_SPREAD)
    return [device.id for device in seats.switch_off_surplus(tx, after)]


def _terms(tx: Transaction, terms: Terms, stated: Statement, last: Statement | None) -> Terms:
    """Apply a statement. Its plan is copied only if it is new, so the vendor's additions stay."""
    name = stated.plan.strip()
    plan = plans.named(tx, name, terms)
    if plan and name != terms.plan:
        terms = plan.copied_to(terms)
    plan = plan or plans.Plan(name=name)
    left = min(max(1, stated.paid_until - int(stated.as_of)), plans.MAX_DURATION)
    terms = replace(
        terms,
        subscription=True,
        expires_at=stated.paid_until,
        trial_seconds=left if plan.trial or stated.trial else 0,
        trial_pending=False,
        # An address that the vendor gave stays, whereas an earlier statement's does not.
        email=stated.email or (None if last and last.email else terms.email),
    )
    given = {"owner": stated.owner, "plan": name, "seats": stated.seats or plan.seats or 1}
    return terms.changed(tx.now, given)


def _undo_cuts(tx: Transaction, licence: Licence, since: int) -> None:
    """Switch on the devices that were switched off by a statement that was already out of date."""
    column = schema.audit.c
    switches = column.action.in_(("device.switched_on", "device.switched_off"))
    query = sa.select(schema.audit).where(column.licence_id == licence.id, column.at >= since)
    entries = tx.db.execute(query.where(switches).order_by(column.id))
    last_actors = {json.loads(entry.detail)["device"]: entry.actor for entry in entries}
    for device in seats.list_devices(tx, licence, None):
        if last_actors.get(device.id) == _ACTOR and device.activated and not device.enabled:
            # No seat is claimed, since the surplus is switched off again afterwards.
            seats.update(tx, licence.id, device.id, enabled=True, switched_off=False)
            tx.audit("device.switched_on", licence.id, device=device.id, name=device.name)
