"""Checks an owner's password and keeps their browser sessions."""

import logging
import secrets
import unicodedata
from functools import cache

import argon2
import sqlalchemy as sa

from veizik_base.errors import UsageError
from veizik_base.times import DAY, HOUR
from veizik_licensing.daemon.problems import wrong_credentials
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.storage.database import Transaction, digest
from veizik_licensing.daemon.storage.limits import Limit, network_of
from veizik_licensing.daemon.storage.schema import approvals, password_links, sessions
from veizik_licensing.daemon.terms import licences
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.licence_key import parse_key
from veizik_licensing.protocol import MAX_PASSWORD
from veizik_manifests.product import UNPRINTABLE

_LOG = logging.getLogger(__name__)
MIN_PASSWORD = 8
SESSION_SECONDS = 12 * HOUR

# This is the Argon2id cost that OWASP advises. A guess also needs the licence key, which is random
# and is stored hashed.
_HASHER = argon2.PasswordHasher(time_cost=2, memory_cost=19 * 1024, parallelism=1)


def hash_password(password: str) -> str:
    if not MIN_PASSWORD <= len(password) <= MAX_PASSWORD or UNPRINTABLE.search(password):
        raise UsageError(
            f"A password must be one line of {MIN_PASSWORD} to {MAX_PASSWORD:,} characters.",
            "Choose another.",
        )
    return _HASHER.hash(_normalised(password))


def unknown_password() -> str:
    """Return the hash of a password that nobody knows, for an owner who has yet to choose one."""
    return _HASHER.hash(secrets.token_bytes())


def matches(password_hash: str, password: str) -> bool:
    try:
        return _HASHER.verify(password_hash, _normalised(password))
    except argon2.exceptions.VerifyMismatchError:
        return False


def authenticate(service: Service, key: str, password: str, address: str) -> Licence:
    """Return the licence with this key and password, or raise as `check_password` does.

    An unknown key takes the same steps as a wrong password, so timing does not tell them apart.
    """
    key = parse_key(key)
    with service.reading() as tx:
        licence = licences.with_key(tx, key)
    return check_password(service, licence.id if licence else key, licence, password, address)


def check_password(
    service: Service, subject: str, licence: Licence | None, password: str, address: str
) -> Licence:
    """Return the licence if the password is correct. Raises `Problem` if not, or past a limit.

    Wrong guesses are limited for each address, and for each licence from all addresses together. An
    address that has signed in correctly is exempt from that last limit for 90 days. A licence's
    counts belong to its password, so a new password ends a lock-out.
    """
    network = network_of(address)
    guessed = licence.password_hash if licence else subject
    exemption = Limit("known", subject, network, maximum=1, seconds=90 * DAY)
    limits = [
        Limit("passwords", guessed, network, maximum=10),
        Limit("passwords from", network, maximum=100),
    ]
    with service.reading() as tx:
        exempt = exemption.seconds_left(tx)
        if not exempt:
            limits.append(Limit("passwords for", guessed, maximum=100, seconds=HOUR))
        for limit in limits:
            limit.check(tx)
    correct = matches(licence.password_hash if licence else _dummy_hash(), password)
    if not (correct and exempt):
        with service.writing("service") as tx:
            for limit in [exemption] if correct else limits:
                limit.count(tx)
    if licence is None or not correct:
        _LOG.debug("A sign-in from %s has a wrong %s.", address, "password" if licence else "key")
        raise wrong_credentials()
    return licence


def lock_if_unchanged(tx: Transaction, checked: Licence) -> Licence:
    """Lock the licence. Raises `Problem` if its key or password has changed since the check."""
    licence = licences.find(tx, checked.id, lock=True)
    if (licence.key_digest, licence.password_hash) != (checked.key_digest, checked.password_hash):
        raise wrong_credentials()
    return licence


def set_password(tx: Transaction, licence: Licence, password_hash: str) -> None:
    """Change the password, and end the licence's password link and its sign-ins."""
    licences.update(tx, licence, password_hash=password_hash)
    tx.db.execute(sa.delete(password_links).where(password_links.c.licence_id == licence.id))
    end_sign_ins(tx, licence)
    tx.audit("licence.password_changed", licence.id)


def end_sign_ins(tx: Transaction, licence: Licence) -> None:
    """End every session, and deny approvals that are not yet redeemed."""
    tx.db.execute(sa.delete(sessions).where(sessions.c.licence_id == licence.id))
    theirs = (approvals.c.licence_id == licence.id) & (approvals.c.status == "approved")
    tx.db.execute(sa.update(approvals).where(theirs).values(status="denied"))


def sign_in(tx: Transaction, licence: Licence, token: str) -> None:
    if start_session(tx, licence, token):
        tx.audit("owner.signed_in", licence.id)


def start_session(tx: Transaction, licence: Licence, token: str) -> bool:
    """Start a session with this token. Return False if it has been started already."""
    until = tx.now + SESSION_SECONDS
    return tx.insert_new(sessions, digest=digest(token), licence_id=licence.id, keep_until=until)


def signed_in(tx: Transaction, token: str, *, lock: bool = False) -> Licence | None:
    """Return the licence that a session token is signed in to, or None."""
    current = (sessions.c.digest == digest(token)) & (sessions.c.keep_until > tx.now)
    licence_id = tx.db.scalar(sa.select(sessions.c.licence_id).where(current))
    if licence_id is None:
        return None
    licence = licences.find(tx, licence_id, lock=lock)
    # Check again, because whoever held the lock may have reset the password.
    return signed_in(tx, token) if lock else licence


def sign_out(tx: Transaction, token: str) -> None:
    tx.db.execute(sa.delete(sessions).where(sessions.c.digest == digest(token)))


def _normalised(password: str) -> bytes:
    """Encode a password in one Unicode form, because systems differ in how they write accents."""
    return unicodedata.normalize("NFKC", password[: MAX_PASSWORD + 1]).encode(errors="replace")


@cache
def _dummy_hash() -> str:
    return unknown_password()
