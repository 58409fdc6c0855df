"""These are the vendor's operations, for the command line and the admin API."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from veizik_base.errors import UsageError
from veizik_base.files import producing
from veizik_base.times import LAST_TIME, format_duration, iso_time
from veizik_licensing.daemon import refusals, stock
from veizik_licensing.daemon.access import approvals, granting, owners, password_links
from veizik_licensing.daemon.audit import events
from veizik_licensing.daemon.problems import Conflict, Denied
from veizik_licensing.daemon.seating import leases, seats
from veizik_licensing.daemon.seating.occupancy import SeatsFull, Usage
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.storage.database import Transaction, digest
from veizik_licensing.daemon.storage.schema import device_keys, devices, enrolment_tokens
from veizik_licensing.daemon.terms import licences, plans, search
from veizik_licensing.daemon.terms.licences import Licence, Terms
from veizik_licensing.lease import Lease
from veizik_licensing.licence_key import new_key
from veizik_licensing.protocol import OfflineRequest

_ACTIONS = {"active": "resumed", "suspended": "suspended", "revoked": "revoked"}
_IDS_A_QUERY = 1000


def summary(tx: Transaction, licence: Licence) -> dict[str, Any]:
    return _summary(tx, licence, seats.usage(tx, licence))


def summaries(tx: Transaction, found: list[Licence]) -> list[dict[str, Any]]:
    return [_summary(tx, *pair) for pair in zip(found, seats.usages(tx, found), strict=True)]


def _summary(tx: Transaction, licence: Licence, usage: Usage) -> dict[str, Any]:
    return {
        "id": licence.id,
        "state": licence.state(tx.now),
        **licence.terms.as_json(),
        **usage.as_json(),
        "abandoned_containers": licence.abandoned_containers + usage.silent_containers,
        "created_at": iso_time(licence.created_at),
    }


def details(tx: Transaction, name: str) -> dict[str, Any]:
    """Return a licence's summary with all its devices. `name` may be a device's id."""
    licence = licences.find_by_any_name(tx, name)
    return {**with_refused_devices(tx, licence), "devices": list_devices(tx, licence)}


def with_refused_devices(tx: Transaction, licence: Licence) -> dict[str, Any]:
    return {**summary(tx, licence), "refused_devices": refusals.unlisted(tx, licence.id)}


def list_devices(
    tx: Transaction, licence: Licence, limit: int | None = None, after: str = ""
) -> list[dict[str, Any]]:
    found = seats.list_devices(tx, licence, limit, after)
    refused = refusals.of_devices(tx, licence.id, found[0].id, found[-1].id) if found else {}
    return [device.as_json() | {"last_refusal": refused.get(device.id)} for device in found]


def issue(tx: Transaction, given: Mapping[str, Any], password_hash: str) -> dict[str, Any]:
    """Issue a licence, and return its summary with its key. Only the key's hash is stored."""
    key, terms = new_key(), plans.new_terms(tx, given)
    licence = licences.issue(tx, terms, key, password_hash)
    return {"key": key, **summary(tx, licence), **stock.review(tx, terms.models, terms.models)}


def issue_with_link(tx: Transaction, given: Mapping[str, Any], public_url: str) -> dict[str, Any]:
    """Issue a licence, with a link at which its owner chooses the password."""
    issued = issue(tx, given, owners.unknown_password())
    return issued | password_links.create(tx, issued["id"], public_url)


def list_licences(
    tx: Transaction,
    *,
    expiring_within: int | None = None,
    reference: str | None = None,
    after: str = "",
    limit: int | None = None,
    **filters: str | None,
) -> list[Licence]:
    """Return licences in order of id. `filters` are those of `search.find`."""
    column = schema.licences.c
    query = sa.select(schema.licences).where(column.id > after).order_by(column.id).limit(limit)
    if reference is not None:
        query = query.where(licences.has_reference(reference))
    if expiring_within is not None:
        soon = column.expires_at.between(tx.now + 1, tx.now + expiring_within)
        query = query.where(soon, column.status != "revoked")
    if (found := search.find(tx.db, filters)) is None:
        return [Licence.from_row(row) for row in tx.db.execute(query)]
    ids = sorted(it for it in found if it > after)
    batches = (ids[start : start + _IDS_A_QUERY] for start in range(0, len(ids), _IDS_A_QUERY))
    queries = (query.where(column.id.in_(batch)) for batch in batches)
    rows = (row for each in queries for row in tx.db.execute(each).all())
    return [Licence.from_row(row) for row in islice(rows, limit)]


def amend(tx: Transaction, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Change a licence's terms, and switch off the devices that exceed its seats.

    Devices get the new terms as they renew. Raises `Denied` if the licence is revoked.
    """
    before = _lock_unless_revoked(tx, name)
    after = change_terms(tx, before, plans.amended_terms(tx, before.terms, given))
    switched_off = [device.id for device in seats.switch_off_surplus(tx, after)]
    models = stock.review(tx, before.terms.models, after.terms.models)
    return {**summary(tx, after), "switched_off": switched_off, **models}


def change_terms(tx: Transaction, before: Licence, terms: Terms) -> Licence:
    """Store and audit a locked licence's new terms, and return the licence with them."""
    after = replace(before, terms=terms)
    events.announce_if_expired(tx, before)
    old, new = before.terms.as_json(), after.terms.as_json()
    licences.update(tx, after, **terms.as_row())
    if changes := {term: value for term, value in new.items() if value != old[term]}:
        search.update(tx.db, after.id, new)
        tx.audit("licence.amended", after.id, **changes, was={term: old[term] for term in changes})
    return after


def renew(tx: Transaction, name: str, duration: str | None = None) -> dict[str, Any]:
    """Add time to a licence, from the later of now and its end. The default is its plan's duration.

    Raises `Conflict` if it has no end or is a subscription, and `Denied` if it is revoked.
    """
    licence = _lock_unless_revoked(tx, name)
    terms = licence.terms
    if terms.subscription:
        message = "The licence is a subscription, so the shop's next statement would undo that."
        raise Conflict("is_subscription", message, "Have the shop state a later `paid_until`.")
    if terms.expires_at is None and not terms.trial_pending:
        hint = "To give it an end, amend its `expires`."
        raise Conflict("never_ends", "The licence never ends, so it can't be renewed.", hint)
    plan = plans.get(tx, terms.plan)
    default = plan.duration_seconds if plan else None
    seconds = default if duration is None else plans.parse_length(duration)
    if seconds is None:
        raise UsageError(
            f"The plan {terms.plan!r} has no duration to renew by.", "Give one: `--for 30d`."
        )
    events.announce_if_expired(tx, licence)
    if terms.expires_at is None:
        terms = replace(terms, trial_seconds=min(terms.trial_seconds + seconds, plans.MAX_DURATION))
    else:
        terms = replace(terms, expires_at=min(max(tx.now, terms.expires_at) + seconds, LAST_TIME))
    licences.update(tx, licence, **terms.as_row())
    detail = {"added": format_duration(seconds), "expires_at": iso_time(terms.expires_at)}
    tx.audit("licence.renewed", licence.id, **detail)
    return summary(tx, replace(licence, terms=terms))


def set_status(tx: Transaction, name: str, status: str) -> dict[str, Any]:
    licence = licences.find(tx, name, lock=True)
    if licence.status != status:
        licences.update(tx, _lock_unless_revoked(tx, licence.id), status=status)
        tx.audit(f"licence.{_ACTIONS[status]}", licence.id)
    return summary(tx, replace(licence, status=status))


def reset_password(
    tx: Transaction, name: str, password_hash: str, disconnect: bool = False
) -> dict[str, Any]:
    """Set a new password. With `disconnect`, also undo all that the old one gave access to."""
    licence = licences.find(tx, name, lock=True)
    owners.set_password(tx, licence, password_hash)
    approvals.guess_limit(licence).clear(tx)
    outcome = _disconnect(tx, licence) if disconnect else {}
    return summary(tx, licence) | outcome


def reset_by_link(tx: Transaction, name: str, public_url: str, disconnect: bool) -> dict[str, Any]:
    """Return a licence's summary with a new link. With `disconnect`, its password ends now."""
    if disconnect:
        outcome = reset_password(tx, name, owners.unknown_password(), disconnect=True)
    else:
        outcome = summary(tx, licences.find(tx, name))
    return outcome | password_links.create(tx, name, public_url)


def replace_key(tx: Transaction, name: str) -> dict[str, Any]:
    """Give a licence a new key, end its sign-ins, and return its summary with that key."""
    licence, key = _lock_unless_revoked(tx, name), new_key()
    licences.update(tx, licence, key_digest=digest(key))
    owners.end_sign_ins(tx, licence)
    tx.audit("licence.key_replaced", licence.id)
    return {"key": key, **summary(tx, licence)}


def release(tx: Transaction, name: str, device: str | None = None) -> dict[str, Any]:
    """Stop counting a licence's unreturned leases, or else every lease of one device."""
    licence = licences.find(tx, name, lock=True)
    chosen = None if device is None else seats.resolve(tx, licence, device)
    released = leases.release(tx, licence, chosen)
    return {**summary(tx, licence), "released": released}


def switch_off(tx: Transaction, name: str, device: str) -> dict[str, Any]:
    """Switch off one device of a licence, and return it."""
    licence = licences.find(tx, name, lock=True)
    chosen = seats.resolve(tx, licence, device)
    seats.switch(tx, licence, chosen, False)
    return seats.resolve(tx, licence, chosen.id).as_json()


def answer_request(
    service: Service, name: str, request: OfflineRequest, seconds: int, output: Path
) -> Lease:
    """Give an air-gapped device a seat, provided that its lease can be written to `output`."""
    service.state.check_output(output)
    with ExitStack() as writing:
        # Opening a pipe waits for its reader, so that comes before any lock on the database.
        partial = writing.enter_context(producing(output))
        with service.writing("vendor") as tx:
            lease, text = offline_lease(service, tx, name, request, seconds)
            partial.write_text(text)
            writing.close()
    return lease


def offline_lease(
    service: Service, tx: Transaction, name: str, request: OfflineRequest, seconds: int
) -> tuple[Lease, str]:
    """Answer a request. If the seats are full, name the vendor's remedy, not the owner's."""
    try:
        licence = licences.find(tx, name, lock=True)
        return granting.answer_air_gap(service, tx, licence, request, seconds)
    except SeatsFull as full:
        full.hint = (
            "Add one with `veizik licensing amend --seats`, "
            "or free one with `veizik licensing release --device`."
        )
        raise


def set_plan(tx: Transaction, plan: plans.Plan) -> dict[str, Any]:
    before = plans.get(tx, plan.name) or plan
    return plans.save(tx, plan) | stock.review(tx, before.models, plan.models)


def audit_log(
    tx: Transaction, name: str | None, limit: int, before: int | None = None
) -> list[dict[str, Any]]:
    """Return the newest `limit` entries, oldest first."""
    column = schema.audit.c
    shown = column["id", "at", "licence_id", "actor", "action", "detail"]
    query = sa.select(*shown).order_by(column.id.desc()).limit(limit)
    if name:
        query = query.where(column.licence_id == licences.find(tx, name).id)
    if before is not None:
        query = query.where(column.id < before)
    return [events.entry_as_json(row) for row in reversed(tx.db.execute(query).all())]


def _lock_unless_revoked(tx: Transaction, name: str) -> Licence:
    licence = licences.find(tx, name, lock=True)
    if licence.status == "revoked":
        raise Denied("licence_revoked", "The licence is revoked, for good.", "Issue a new one.")
    return licence


def _disconnect(tx: Transaction, licence: Licence) -> dict[str, Any]:
    """Deactivate every device and revoke every enrolment token. Lock the licence first.

    Switching devices off would not do: an intruder can add a key under the id of one of the
    customer's devices, and that key would work again as soon as the device was switched on.
    The seats are freed, except those of air-gapped devices, which run on regardless.
    """
    theirs = devices.c.licence_id == licence.id
    # The intruder may have switched devices off, which would keep a new token from enrolling them.
    blank = {"enabled": False, "switched_off": False, "lease_until": 0, "returned_until": 0}
    tx.db.execute(sa.update(devices).where(theirs).values(blank))
    online = theirs & (devices.c.offline_until <= tx.now)
    tx.db.execute(sa.update(devices).where(online).values(runs_until=0))
    tx.db.execute(sa.delete(schema.copies).where(schema.copies.c.licence_id == licence.id))
    keys = sa.delete(device_keys).where(device_keys.c.licence_id == licence.id)
    count = len(set(tx.db.scalars(keys.returning(device_keys.c.device_id))))
    token = enrolment_tokens.c
    live = sa.update(enrolment_tokens).where(
        token.licence_id == licence.id, token.revoked_at.is_(None)
    )
    revoked = sorted(tx.db.scalars(live.values(revoked_at=tx.now).returning(token.name)))
    tx.audit("licence.disconnected", licence.id, devices=count, enrolment_tokens=revoked)
    kept = sa.select(devices.c.id).where(theirs, devices.c.offline_until > tx.now)
    return {
        "disconnected": count,
        "revoked_tokens": revoked,
        "air_gapped": sorted(tx.db.scalars(kept)),
    }
