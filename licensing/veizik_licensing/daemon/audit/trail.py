"""Tells a licence's owner what its audit log holds, in plain words.

Only the actions and details that are named here are shown. So nothing that is added to the log
later reaches a customer by accident. Nor do the vendor's references and admin tokens' names.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from veizik_licensing.daemon.seating import seats
from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.storage.schema import audit
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.protocol import DEVICE_ID

# Each sentence is filled in from the entry's detail. `{who}` is the device's present name.
_SENTENCES = {
    "device.activated": "{who} was {activated}.",
    "device.approved": "{who} was approved in a browser.",
    "device.denied": "{who} was denied in a browser.",
    "device.deactivated": "{who} was deactivated.",
    "device.copied": "A clone or a restored copy of {who} was given a lease.",
    "device.switched_on": "{who} was switched on.",
    "device.switched_off": "{who} was switched off.",
    "device.renamed": "{was} was renamed to {name}.",
    "device.removed": "{who} was removed from the list.",
    "device.released": "The lease of {who} no longer counts against the seats.",
    "device.seat_returned": "The air-gap seat of {who} was returned.",
    "seats.full": "A device could not be given a seat, because every seat was taken.",
    "model.fetched": "{who} fetched a file of {model} {version}.",
    "enrolment.created": "The enrolment token {name} was made.",
    "enrolment.used": "A device enrolled with the ephemeral token {name}.",
    "enrolment.revoked": "The enrolment token {name} was revoked.",
    "owner.signed_in": "Someone signed in with the password.",
    "licence.issued": "The licence was issued on the {plan} plan.",
    "licence.amended": "The licence was changed{changes}.",
    "licence.renewed": "The licence was renewed{until}.",
    "licence.trial_started": "The trial started, and lasts{until}.",
    "licence.expires_soon": "The licence was near its end: it was valid{until}.",
    "licence.expired": "The licence expired.",
    "licence.suspended": "The licence was suspended.",
    "licence.resumed": "The licence was resumed.",
    "licence.revoked": "The licence was revoked.",
    "licence.key_replaced": "The licence key was replaced.",
    "licence.password_changed": "The password was changed.",
    "licence.password_link_made": "A link for setting the password was made.",
    "licence.disconnected": "Every device was disconnected, and every enrolment token revoked.",
}
_TERMS = {
    "owner": "owner",
    "plan": "plan",
    "seats": "seats",
    "expires_at": "end",
    "lease": "lease",
    "grace": "grace period",
    "models": "models",
    "reclaim": "freeing a seat when its lease ends",
    "devices_need_password": "password to manage devices",
    "allow_air_gap": "air-gap leases",
    "allow_ephemeral": "ephemeral tokens",
    "channels": "channels",
    "trial": "trial",
}


@dataclass(frozen=True, kw_only=True)
class Entry:
    at: int
    text: str
    device: str  # the id of the device that it concerns, or empty
    actor: str
    acting_device: str  # the actor's id if that is a device, or empty


def read(tx: Transaction, licence: Licence, *, device: str, skip: int, limit: int) -> list[Entry]:
    """Return entries, newest first. `device` is an id, or empty for all of them."""
    query = sa.select(audit).where(audit.c.licence_id == licence.id, audit.c.action.in_(_SENTENCES))
    if device:
        query = query.where(_about(device) | (audit.c.actor == f"device {device}"))
    rows = tx.db.execute(query.order_by(audit.c.id.desc()).offset(skip).limit(limit)).all()
    details = [json.loads(row.detail) for row in rows]
    ids = [detail["device"] for detail in details if detail.get("device")]
    actors = ["".join(re.findall(f"^device ({DEVICE_ID})$", row.actor)) for row in rows]
    names = {it.id: it.name for it in seats.get_each(tx, licence, ids + actors)}
    return [
        Entry(
            at=row.at,
            text=_sentence(row.action, detail, names),
            device=detail.get("device") or "",
            actor=f"The device {names.get(actor, '')}" if actor else _actor(row.actor),
            acting_device=actor,
        )
        for row, detail, actor in zip(rows, details, actors, strict=True)
    ]


def last_about(tx: Transaction, licence: Licence, device: str) -> dict[str, Any]:
    """Return the `action` and the detail of a device's newest entry, or nothing if it has none."""
    query = sa.select(audit).where(audit.c.licence_id == licence.id, _about(device))
    row = tx.db.execute(query.order_by(audit.c.id.desc()).limit(1)).first()
    return {**json.loads(row.detail), "action": row.action} if row else {}


def _about(device: str) -> sa.ColumnElement[bool]:
    return audit.c.detail.contains(f'"device": "{device}"', autoescape=True)


def _sentence(action: str, detail: dict[str, Any], names: dict[str, str]) -> str:
    changes = ""
    if action == "licence.amended":
        was = detail.get("was", {})
        changes = "; ".join(
            f"{label} from {_value(term, was.get(term))} to {_value(term, detail[term])}"
            for term, label in _TERMS.items()
            if term in detail
        )
    words = {
        "who": names.get(detail.get("device", "")) or detail.get("name") or "A device",
        "activated": "given an air-gap lease" if detail.get("offline") else "activated",
        "changes": changes and f": {changes}",
        "until": f" until {detail['expires_at'][:10]}" if detail.get("expires_at") else "",
    }
    return _SENTENCES[action].format_map(detail | words)


def _value(term: str, value: Any) -> str:
    if term == "expires_at":
        return value[:10] if value else "none"
    if isinstance(value, list):
        return ", ".join(value or ["all"])
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def _actor(actor: str) -> str:
    if found := re.fullmatch("(owner|device) at (.*)", actor):
        return f"{'The owner' if found[1] == 'owner' else 'A device'}, from {found[2]}"
    # The vendor's own tokens are recorded with no address.
    if found := re.fullmatch("token (.*) at ([0-9a-f]*[.:][0-9a-f.:]+)", actor):
        return f"The enrolment token {found[1]}, from {found[2]}"
    return {"service": "The service", "device": "A device"}.get(actor, "The vendor")
