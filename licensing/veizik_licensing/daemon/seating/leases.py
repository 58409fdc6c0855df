"""Gives, renews and takes back devices' leases.

To avoid deadlocks, rows are always locked in one order: licence, device, key.
"""

import logging
from dataclasses import dataclass, replace

import sqlalchemy as sa

from veizik_base.times import DAY
from veizik_licensing.daemon import refusals
from veizik_licensing.daemon.problems import Denied
from veizik_licensing.daemon.seating import copies, device_keys, ephemeral, holding, seats
from veizik_licensing.daemon.seating.device_keys import KeyHolder
from veizik_licensing.daemon.seating.occupancy import DeviceRow, SeatsFull
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.storage.limits import Limit
from veizik_licensing.daemon.storage.schema import devices
from veizik_licensing.daemon.terms import licences
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.lease import Lease, Refusal
from veizik_licensing.protocol import ALL_PUBLIC, Description, Sequence

_LOG = logging.getLogger(__name__)
_CLOCK_TOLERANCE_SECONDS = 5


@dataclass(frozen=True)
class DeviceRequest:
    """A device's request for a lease. The thumbprint identifies its key."""

    thumbprint: str
    nonce: str = ""
    clock: int | None = None
    offline_seconds: int | None = None  # The length of an air-gap lease, if it is for one.
    versions: str = ""  # What the device reports, in its stored form.
    sequence: Sequence | None = None


# Renewal is nearly all of the load, so its statements are built once.
_SEEN = holding.seen_at(sa.bindparam("now"))
_EXTEND_DEVICE = (
    sa.update(devices)
    .where(devices.c.licence_id == sa.bindparam("licence"), devices.c.id == sa.bindparam("device"))
    .where(devices.c.enabled)
    .values(
        last_seen=sa.bindparam("now"),
        lease_until=holding.later(_SEEN["lease_until"], sa.bindparam("expires")),
        runs_until=holding.later(_SEEN["runs_until"], sa.bindparam("ends")),
    )
)


def activate(
    tx: Transaction,
    licence: Licence,
    device: Description,
    request: DeviceRequest,
    *,
    enrolled_with: str | None = None,
    is_ephemeral: bool = False,
) -> Lease:
    """Give the device a seat, register its key and return its lease.

    The caller must have locked `licence`. Raises `Denied` if the licence is not active or is full.
    """
    tx.applicant[:] = licence.id, device.id, device.name
    # A container that restarts is no new device.
    if denial := licence.renewal_denial(tx.now) if is_ephemeral else licence.denial(tx.now):
        raise denial
    previous = device_keys.holder_of(tx, request.thumbprint)
    if previous and (previous.licence.id, previous.device_id) != (licence.id, device.id):
        # The last licence's owner reads this entry, and must not see another licence's token in it.
        as_device = replace(tx, actor=f"device {previous.device_id}")
        device_keys.remove(as_device, previous, request.thumbprint, for_all=False)
    device_keys.drop_enrolled_if_off(tx, licence.id, device.id)
    seats.take(tx, licence, device, ephemeral=is_ephemeral)
    licence = licences.admit_to_trial(tx, licence, None if is_ephemeral else device.id)
    device_keys.register(tx, licence.id, device, request.thumbprint, enrolled_with)
    if denial := copies.drop_surplus_keys(tx, licence, device, request.thumbprint) or (
        copies.admit(tx, licence, device.id, request.thumbprint, request.sequence)
    ):
        raise denial
    lease = _new_lease(tx, licence, device.id, request, is_ephemeral=is_ephemeral)
    _record_lease(tx, lease, request)
    seats.update(tx, licence.id, device.id, versions=request.versions)
    if lease.offline:
        until = holding.later(devices.c.offline_until, lease.expires_at)
        seats.update(tx, licence.id, device.id, offline_until=until)
    if not is_ephemeral:
        detail = {"device": device.id, "name": device.name}
        tx.audit("device.activated", licence.id, **detail, offline=lease.offline)
    # Containers come and go too often for an entry each.
    elif Limit("enrolled", licence.id, str(enrolled_with), maximum=1, seconds=DAY).is_first(tx):
        tx.audit("enrolment.used", licence.id, name=enrolled_with)
    return lease


def renew_without_lock(tx: Transaction, holder: KeyHolder, request: DeviceRequest) -> Lease | None:
    """Renew a lease without locking the licence, or return None if `renew` must decide.

    Most renewals take this path, because they change no seat.
    """
    if holder.ephemeral or holder.licence.terms.reclaim or holder.licence.renewal_denial(tx.now):
        return None
    lease = _new_lease(tx, holder.licence, holder.device_id, request)
    if not (_extend_device(tx, lease) and copies.advance(tx, request.thumbprint, request.sequence)):
        return None
    device_keys.record_lease(tx, request.thumbprint, lease.grace_ends_at)
    _record_versions(tx, holder, request)
    return lease


def renew(tx: Transaction, request: DeviceRequest) -> Lease | Refusal:
    """Lock the licence, then renew the lease or refuse."""
    holder = device_keys.require_holder(tx, request.thumbprint, lock=True)
    licence = holder.licence
    seats.update(tx, licence.id, holder.device_id, **holding.seen_at(tx.now))
    _record_versions(tx, holder, request)
    denial = licence.renewal_denial(tx.now) or (
        seats.claim(tx, licence, holder.device_id) if holder.enabled else device_off(holder)
    )
    if denial is None and not holder.ephemeral:
        denial = copies.admit(tx, licence, holder.device_id, request.thumbprint, request.sequence)
    if denial is None:
        lease = _new_lease(tx, licence, holder.device_id, request, is_ephemeral=holder.ephemeral)
        _record_lease(tx, lease, request)
        return lease
    if isinstance(denial, SeatsFull) and not holder.may_manage:
        denial = denial.without_devices()
    _LOG.debug("Device %s is refused a lease: %s.", holder.device_id, denial.code)
    refusals.record(tx, denial, licence.id, holder.device_id)
    why = {"reason": denial.code, "message": denial.message, "hint": denial.hint}
    why |= {"plan": licence.terms.plan, "licence_id": licence.id}
    return Refusal(holder.device_id, request.nonce, issued_at=tx.now, **why)


def deactivate(tx: Transaction, thumbprint: str) -> bool:
    """Remove a key, and return whether its lease is one too many, and so takes up a seat."""
    holder = device_keys.require_holder(tx, thumbprint, lock=True)
    seats.update(tx, holder.licence.id, holder.device_id, **holding.seen_at(tx.now))
    device_keys.remove(tx, holder, thumbprint, for_all=True)
    if holder.ephemeral:
        return False
    usage = seats.usage(tx, holder.licence)
    return usage.unreturned > usage.unreturned_allowed


def release(tx: Transaction, licence: Licence, device: DeviceRow | None) -> list[str]:
    """Stop counting leases against the seats, and return the ids of their devices.

    Without `device`, this releases every unreturned lease. With it, this switches that device off
    and releases all its leases, even an air-gap one.
    """
    if device:
        seats.switch(tx, licence, device, False)
    released = [device.id] if device else seats.unreturned_ids(tx, licence)
    for device_id in released:
        which = seats.is_device(licence.id, device_id)
        if not device:  # A device that holds a seat is listed only for its copies.
            which &= ~holding.holds_seat(tx, licence.terms.reclaim)
        ends = dict.fromkeys(("lease_until", "runs_until", "offline_until", "returned_until"), 0)
        if tx.db.execute(sa.update(devices).where(which).values(ends)).rowcount:
            keys = device_keys.of_device(licence.id, device_id)
            tx.db.execute(sa.update(schema.device_keys).where(keys).values(runs_until=0))
        copies.release(tx, licence.id, device_id)
        tx.audit("device.released", licence.id, device=device_id)
    return released


def device_off(holder: KeyHolder) -> Denied:
    command = f"`veizik devices on {holder.device_id} --key KEY --password-stdin`"
    hint = f"The licence's owner can switch it on with {command}."
    if holder.enrolled_with is None:
        hint += " Activating it again also switches it on."
    return Denied("device_off", "This device is switched off.", hint)


def _new_lease(
    tx: Transaction,
    licence: Licence,
    device_id: str,
    request: DeviceRequest,
    *,
    is_ephemeral: bool = False,
) -> Lease:
    terms = licence.terms
    seconds, grace = request.offline_seconds or terms.lease_seconds, terms.grace_seconds
    if is_ephemeral:
        seconds, grace = min(seconds, ephemeral.MAX_LEASE_SECONDS), ephemeral.GRACE_SECONDS
    expires = tx.now + seconds
    ends = expires + grace
    # Only a subscription gets a lease past its end. That lease needs a length, to hold a seat.
    last = terms.expires_at if tx.now < (terms.expires_at or 0) else None
    offset = 0 if request.clock is None else tx.now - request.clock
    all_public = ALL_PUBLIC in terms.models
    return Lease(
        device_id=device_id,
        nonce=request.nonce,
        issued_at=tx.now,
        expires_at=min(expires, last or terms.stops_at),
        grace_ends_at=min(ends, terms.stops_at),
        licence_id=licence.id,
        licence_expires_at=terms.expires_at,
        owner=terms.owner,
        plan=terms.plan,
        seats=terms.seats,
        models=() if all_public else terms.models,
        extra_models=terms.named_models if all_public else (),
        clock_offset=offset if abs(offset) > _CLOCK_TOLERANCE_SECONDS else 0,
        offline=request.offline_seconds is not None,
        trial_seconds=terms.trial_seconds,
        ephemeral=is_ephemeral,
        subscription=terms.subscription,
    )


def _record_lease(tx: Transaction, lease: Lease, request: DeviceRequest) -> None:
    _extend_device(tx, lease)
    device_keys.record_lease(tx, request.thumbprint, lease.grace_ends_at)


def _extend_device(tx: Transaction, lease: Lease) -> bool:
    """Store when the lease ends. Return False if the device is off, even if it was on when read."""
    times = {"now": tx.now, "ends": lease.grace_ends_at}
    device = {"licence": lease.licence_id, "device": lease.device_id, "expires": lease.expires_at}
    return bool(tx.db.execute(_EXTEND_DEVICE, {**device, **times}).rowcount)


def _record_versions(tx: Transaction, holder: KeyHolder, request: DeviceRequest) -> None:
    if request.versions != holder.versions:
        seats.update(tx, holder.licence.id, holder.device_id, versions=request.versions)
