"""Keeps admin tokens, and the replies to requests with an idempotency key."""

import base64
import hmac
import json
import secrets
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from cryptography.fernet import Fernet

from veizik_base.errors import UsageError
from veizik_base.times import DAY, iso_time
from veizik_licensing.daemon.problems import NotFound, Problem
from veizik_licensing.daemon.storage.database import Transaction, digest
from veizik_licensing.daemon.storage.schema import admin_tokens, replies
from veizik_licensing.protocol import checked_name

_REPLY_SECONDS = 30 * DAY


def create(tx: Transaction, name: str) -> str:
    name, token = checked_name(name, "A token's name"), f"vzadmin_{secrets.token_urlsafe(32)}"
    if not tx.insert_new(admin_tokens, name=name, digest=digest(token), created_at=tx.now):
        raise UsageError(
            f"There is already a token named {name!r}.", "Choose another name, or --revoke it."
        )
    tx.audit("token.created", None, name=name)
    return token


def revoke(tx: Transaction, name: str) -> None:
    name = checked_name(name, "A token's name")
    if not tx.db.execute(sa.delete(admin_tokens).where(admin_tokens.c.name == name)).rowcount:
        raise NotFound(f"There is no token named {name!r}.", "`veizik licensing token` lists them.")
    tx.audit("token.revoked", None, name=name)


def list_tokens(tx: Transaction) -> list[dict[str, Any]]:
    rows = tx.db.execute(sa.select(admin_tokens).order_by(admin_tokens.c.name))
    return [{"name": row.name, "created_at": iso_time(row.created_at)} for row in rows]


def authenticate(tx: Transaction, token: str) -> str:
    """Return the token's name. Raises `Problem` if the token is unknown."""
    this_row = admin_tokens.c.digest == digest(token)
    name: str | None = tx.db.scalar(sa.select(admin_tokens.c.name).where(this_row))
    if name is None:
        hint = "Make one with `veizik licensing token NAME`."
        challenge = {"WWW-Authenticate": 'Bearer error="invalid_token"'}
        raise Problem(401, "invalid_token", "The admin token is missing or wrong.", hint, challenge)
    return name


def run_once(
    tx: Transaction, token: str, key: str, request: str, action: Callable[[], dict[str, Any]]
) -> tuple[dict[str, Any], bool]:
    """Run `action` once for an idempotency key. Return its reply, and whether this is a repeat.

    A reply may hold a licence key, and a request a password. So the reply is encrypted and the
    request is hashed, with keys derived from the token, which the database does not hold. Raises
    `Problem` if the key was used for another request.
    """
    name = digest(token, key)
    request_digest = hmac.digest(token.encode(), f"request {request}".encode(), "sha256").hex()
    cipher = Fernet(base64.urlsafe_b64encode(hmac.digest(token.encode(), b"replies", "sha256")))
    this_row, until = replies.c.digest == name, tx.now + _REPLY_SECONDS
    if tx.insert_new(
        replies, digest=name, request_digest=request_digest, sealed="", keep_until=until
    ):
        reply = action()
        sealed = cipher.encrypt(json.dumps(reply).encode()).decode()
        tx.db.execute(sa.update(replies).where(this_row).values(sealed=sealed))
        return reply, False
    row = tx.db.execute(sa.select(replies).where(this_row)).one()
    if row.request_digest != request_digest:
        message = "That Idempotency-Key was used for another request."
        raise Problem(422, "idempotency_key_reused", message, "Use a new key for each request.")
    return json.loads(cipher.decrypt(row.sealed)), True
