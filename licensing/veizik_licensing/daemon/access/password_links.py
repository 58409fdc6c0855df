"""A password link lets an owner choose a password, once. A licence has at most one such link.

The link does not sign anyone in. That needs the licence's key too, so a leaked link gives no seat.
Its secret is in the fragment, which no server or proxy is sent.
"""

import secrets
from typing import Any

import sqlalchemy as sa

from veizik_base.hints import ask_vendor
from veizik_base.times import DAY, iso_time
from veizik_licensing.daemon.access import approvals, owners
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.storage.database import Transaction, digest
from veizik_licensing.daemon.storage.schema import password_links
from veizik_licensing.daemon.terms import licences
from veizik_licensing.daemon.terms.licences import Licence

PATH = "/set-password"
LIFETIME_SECONDS = 3 * DAY


def create(tx: Transaction, name: str, public_url: str) -> dict[str, Any]:
    """Make a link for a licence in place of its last one. The present password goes on working."""
    licence, token = licences.find(tx, name, lock=True), secrets.token_urlsafe(32)
    until = tx.now + LIFETIME_SECONDS
    row = {"licence_id": licence.id, "digest": digest(token), "keep_until": until}
    tx.put(password_links, **row, used_by=None)
    tx.audit("licence.password_link_made", licence.id, expires_at=iso_time(until))
    return {
        "password_link": f"{public_url}{PATH}#token={token}",
        "password_link_expires_at": iso_time(until),
    }


def licence_of(tx: Transaction, token: str, form: str = "") -> Licence:
    """Return the link's licence. Raises `Problem` if it has ended, or another form has used it."""
    return licences.find(tx, _require(tx, token, form).licence_id)


def redeem(tx: Transaction, token: str, form: str, password_hash: str) -> None:
    """Set the password and use up the link. Raises as `licence_of` does.

    `form` identifies the posted form, so that the second click of a double click is no error.
    """
    licence = licences.find(tx, _require(tx, token, form).licence_id, lock=True)
    # Check again, because whoever held the lock may have used or replaced the link.
    link = _require(tx, token, form)
    if link.used_by is None:
        owners.set_password(tx, licence, password_hash)
        approvals.guess_limit(licence).clear(tx)
        tx.db.execute(sa.insert(password_links), {**link._asdict(), "used_by": digest(form)})


def _require(tx: Transaction, token: str, form: str) -> sa.Row[Any]:
    column = password_links.c
    current = (column.digest == digest(token)) & (column.keep_until > tx.now)
    link = tx.db.execute(sa.select(password_links).where(current)).first()
    if link is None or link.used_by not in (None, digest(form)):
        message = "This link has been used, has expired or is incomplete."
        hint = ask_vendor("If you have not set the password yet, ask the vendor for a new link.")
        raise Problem(410, "link_ended", message, hint)
    return link
