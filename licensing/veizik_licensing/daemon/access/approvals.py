"""The device flow (RFC 8628) gives a device a code to redeem once an owner has approved it."""

import secrets
from dataclasses import dataclass

import sqlalchemy as sa

from veizik_base.times import DAY, HOUR, MINUTE
from veizik_licensing.daemon.problems import Denied, Problem
from veizik_licensing.daemon.seating import leases
from veizik_licensing.daemon.storage.database import Transaction, digest
from veizik_licensing.daemon.storage.limits import Limit, network_of
from veizik_licensing.daemon.storage.schema import approvals
from veizik_licensing.daemon.terms import licences
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.licence_key import plain_symbols
from veizik_licensing.protocol import Description

LIFETIME_SECONDS = 10 * MINUTE
POLL_SECONDS = 2

_ALPHABET = "BCDFGHJKLMNPQRSTVWXZ"
_CODE_LENGTH = 8
_KEEP_DECIDED_SECONDS = 30 * DAY


@dataclass(frozen=True)
class Approval:
    """A device's request for a seat.

    Its status goes from "pending" to "approved" or "denied". An approved request ends as
    "redeemed", as "expired", or with the code of the denial that kept the device from a seat.
    """

    user_code: str
    device: Description
    address: str
    created_at: int
    status: str


def create(
    tx: Transaction, client_id: str, device: Description, thumbprint: str | None, address: str
) -> tuple[str, str]:
    """Start an approval, and return its device code and its user code."""
    limit = Limit("offers", network_of(address), maximum=300)
    limit.check(tx)
    limit.count(tx)
    while True:
        device_code = secrets.token_urlsafe(32)
        user_code = _hyphenated("".join(secrets.choice(_ALPHABET) for _ in range(_CODE_LENGTH)))
        if tx.insert_new(
            approvals,
            device_code_digest=digest(device_code),
            user_code=user_code,
            client_id=client_id,
            thumbprint=thumbprint,
            device_id=device.id,
            name=device.name,
            system=device.system,
            address=address,
            status="pending",
            created_at=tx.now,
            polled_at=0,
            poll_seconds=POLL_SECONDS,
            keep_until=tx.now + HOUR,
        ):
            return device_code, user_code


def guess_limit(licence: Licence) -> Limit:
    return Limit("codes by", licence.id, maximum=10)


def look_up(tx: Transaction, licence: Licence, typed: str, address: str) -> Approval | None:
    """Return the approval with the code that an owner typed, if it is pending or they decided it.

    An unknown code counts towards the limit on guesses, so the caller must commit even then. Raises
    `Problem` once the limit is reached.
    """
    limits = (guess_limit(licence), Limit("codes from", network_of(address), maximum=50))
    for limit in limits:
        limit.check(tx)
    query = sa.select(approvals).where(approvals.c.user_code == normalise_code(typed))
    row = tx.db.execute(query.with_for_update()).first()
    if row is None:
        for limit in limits:
            limit.count(tx)
        return None
    ran_out = tx.now >= row.created_at + LIFETIME_SECONDS
    status = "expired" if ran_out and row.status in ("pending", "approved") else row.status
    if status != "pending" and row.licence_id != licence.id:
        return None
    device = Description(row.device_id, row.name, row.system)
    return Approval(row.user_code, device, row.address, row.created_at, status)


def decide(tx: Transaction, licence: Licence, approval: Approval, approved: bool) -> str | None:
    """Record the owner's decision, or return why it comes too late.

    The licence is checked later, in `redeem`, so that the device is told of a denial.
    """
    status = "approved" if approved else "denied"
    if approval.status == "redeemed" and not approved:
        return "That came too late: the device had been approved, and had taken its seat."
    if approval.status == "denied" and approved:
        return "That came too late: the device had been denied."
    if approval.status not in ("pending", "approved") or approval.status == status:
        return None
    this_row = approvals.c.user_code == approval.user_code
    decided = {"licence_id": licence.id, "keep_until": tx.now + _KEEP_DECIDED_SECONDS}
    tx.db.execute(sa.update(approvals).where(this_row).values(status=status, **decided))
    tx.audit(f"device.{status}", licence.id, device=approval.device.id, name=approval.device.name)
    return None


def poll(tx: Transaction, device_code: str, client_id: str, thumbprint: str) -> str | Problem:
    """Return the id of the licence that approved the code, or else the OAuth error to send.

    The error is returned because the caller must commit the time of this poll either way. Raises
    `Problem` if the code is unknown or belongs to another device.
    """
    this_row = approvals.c.device_code_digest == digest(device_code)
    row = tx.db.execute(sa.select(approvals).where(this_row).with_for_update()).first()
    if row is None or row.client_id != client_id or row.thumbprint not in (None, thumbprint):
        raise _invalid_grant()
    if row.status == "redeemed":
        raise _invalid_grant()
    if tx.now >= row.created_at + LIFETIME_SECONDS:
        return Problem(400, "expired_token", "The code expired before it was approved.")
    if row.status not in ("pending", "approved"):
        return Problem(400, "access_denied", "The request was denied.")
    # One second is allowed for rounding and for timers that run fast.
    too_soon = row.status == "pending" and tx.now - row.polled_at < row.poll_seconds - 1
    pace = {"polled_at": tx.now, "poll_seconds": row.poll_seconds + 5 * too_soon}
    tx.db.execute(sa.update(approvals).where(this_row).values(thumbprint=thumbprint, **pace))
    if too_soon:
        return Problem(400, "slow_down", "Wait five seconds longer between requests.")
    if row.status == "pending":
        return Problem(400, "authorization_pending", "The owner has not decided yet.")
    return str(row.licence_id)


def redeem(tx: Transaction, licence_id: str, device_code: str, thumbprint: str) -> None:
    """Use up an approved code and give its device a seat. Raises `Denied` if that is refused."""
    licence = licences.find(tx, licence_id, lock=True)
    row = tx.db.execute(_conclude(device_code, "redeemed").returning(approvals)).first()
    if row is None:
        raise _invalid_grant()
    device = Description(row.device_id, row.name, row.system)
    leases.activate(tx, licence, device, leases.DeviceRequest(thumbprint))


def record_denial(tx: Transaction, device_code: str, denial: Denied) -> None:
    """Record why `redeem` gave no seat, so that the owner's page can say it."""
    tx.db.execute(_conclude(device_code, denial.code))


def _conclude(device_code: str, status: str) -> sa.Update:
    this_row = approvals.c.device_code_digest == digest(device_code)
    approved = approvals.c.status == "approved"
    return sa.update(approvals).where(this_row, approved).values(status=status)


def normalise_code(typed: str) -> str:
    return _hyphenated(plain_symbols(typed)[: 2 * _CODE_LENGTH])


def _hyphenated(symbols: str) -> str:
    return "-".join(filter(None, (symbols[:4], symbols[4:])))


def _invalid_grant() -> Problem:
    return Problem(400, "invalid_grant", "The code is unknown, used, or for another device.")
