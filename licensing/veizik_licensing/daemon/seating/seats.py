"""These rules decide which devices hold a licence's seats. Lock the licence before any change."""

import unicodedata
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from veizik_base.errors import UsageError
from veizik_base.hints import ask_vendor
from veizik_base.times import HOUR
from veizik_licensing.daemon.folding import searchable
from veizik_licensing.daemon.problems import NotFound
from veizik_licensing.daemon.seating import holding
from veizik_licensing.daemon.seating.occupancy import DeviceRow, SeatsFull, Shortage, Usage
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.storage.limits import Limit
from veizik_licensing.daemon.storage.schema import device_keys, devices
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.protocol import Description, checked_name

_MAX_DEVICES_NAMED = 10
_MAX_IDS_IN_QUERY = 1000


def usage(tx: Transaction, licence: Licence, *, without: str = "") -> Usage:
    """Count the seats held and the leases unreturned, leaving out the device with id `without`.

    That device's stale copies still count.
    """
    counts = sa.select(*holding.counts(tx, licence.id, licence.terms.reclaim))
    row: Any = tx.db.execute(counts.where(_belongs_to(licence), devices.c.id != without)).one()
    return Usage(licence.terms.seats, *row)


def usages(tx: Transaction, licences: list[Licence]) -> list[Usage]:
    """Return `usage` for each of the licences, with one query."""
    ids, reclaim = [licence.id for licence in licences], schema.licences.c.reclaim
    # Both tables are filtered, or PostgreSQL reads one whole. A full list has too many ids to name.
    named = devices.c.licence_id.in_(ids) & schema.licences.c.id.in_(ids)
    theirs = named if len(ids) <= _MAX_IDS_IN_QUERY else sa.true()
    query = (
        sa.select(devices.c.licence_id, *holding.counts(tx, devices.c.licence_id, reclaim))
        .join_from(devices, schema.licences)
        .where(theirs)
        .group_by(devices.c.licence_id)
    )
    counts = {row[0]: row[1:] for row in tx.db.execute(query)}
    return [Usage(licence.terms.seats, *counts.get(licence.id, ())) for licence in licences]


def list_devices(
    tx: Transaction, licence: Licence, limit: int | None, after: str = ""
) -> list[DeviceRow]:
    """Return the devices in order of id, so that `after` can page through them."""
    query = _select(tx, licence).where(devices.c.id > after).order_by(devices.c.id)
    return _read(tx, query.limit(limit))


def search(tx: Transaction, licence: Licence, text: str) -> list[str]:
    """Return the ids of the devices whose name holds `text`, or whose id starts with it.

    They are in order of name, with deactivated and reclaimed devices last. Switching a device on or
    off does not move it.
    """
    present = _has_key() & holding.present(tx, licence.terms.reclaim)
    rows = tx.db.execute(
        sa.select(present, devices.c.name, devices.c.id).where(_belongs_to(licence))
    )
    wanted = searchable(text)
    ordered = sorted((not here, searchable(name), device_id) for here, name, device_id in rows)
    return [found for _, name, found in ordered if wanted in name or found.startswith(wanted)]


def get_each(tx: Transaction, licence: Licence, ids: list[str]) -> list[DeviceRow]:
    """Return the devices that have these ids, in the same order."""
    found = _read(tx, _select(tx, licence).where(devices.c.id.in_(ids)))
    return sorted(found, key=lambda device: ids.index(device.id))


def get(tx: Transaction, licence: Licence, device_id: str) -> DeviceRow | None:
    found = _read(tx, _select(tx, licence).where(devices.c.id == device_id))
    return found[0] if found else None


def resolve(tx: Transaction, licence: Licence, reference: str) -> DeviceRow:
    """Find a device by its id, its name or the start of its id, in that order.

    Raises `NotFound` if none matches, and `UsageError` if several do.
    """
    wanted = checked_name(reference, "A device's id or name")
    for which in _ways_to_match(tx, licence, wanted):
        found = _read(tx, _select(tx, licence).where(which).limit(_MAX_DEVICES_NAMED))
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(f"{device.id} ({device.name})" for device in found)
            raise UsageError(f"{wanted!r} matches several devices: {names}.", "Give a whole id.")
    raise NotFound(f"This licence has no device {wanted!r}.", "`veizik devices` lists them.")


def _ways_to_match(
    tx: Transaction, licence: Licence, wanted: str
) -> Iterator[sa.ColumnElement[bool]]:
    yield devices.c.id == wanted.lower()
    yield devices.c.name == wanted
    folded = _folded(wanted)
    names = tx.db.scalars(sa.select(devices.c.name).where(_belongs_to(licence)).distinct())
    yield devices.c.name.in_([name for name in names if _folded(name) == folded])
    yield devices.c.id.startswith(wanted.lower(), autoescape=True)


def shortage(tx: Transaction, licence: Licence, device_id: str) -> Shortage | None:
    """Return what keeps the device from having a seat, or None if it can have one."""
    if _keeps_seat(tx, licence, device_id):
        return None
    others = usage(tx, licence, without=device_id)
    if others.used < others.seats:
        return None
    order = (devices.c.offline_until > tx.now, devices.c.last_seen, devices.c.id)
    oldest = _select(tx, licence).where(devices.c.id != device_id).order_by(*order)
    oldest = oldest.limit(_MAX_DEVICES_NAMED)
    unreturned = []
    if others.unreturned >= others.unreturned_allowed:
        unreturned = _read(tx, oldest.where(_has_unreturned_lease(tx, licence)))
    holders = _read(tx, oldest.where(_holds_seat(tx, licence)))
    return Shortage(licence_id=licence.id, usage=others, holders=holders, unreturned=unreturned)


def claim(tx: Transaction, licence: Licence, device_id: str) -> SeatsFull | None:
    """Make sure that there is a seat for the device, or return the reason that there is none."""
    if _keeps_seat(tx, licence, device_id):
        return None
    if full := shortage(tx, licence, device_id):
        record_shortage(tx, full)
        return full.denial(tx.now)
    _reclaim_for_good(tx, licence, keep=licence.terms.seats - 1, without=device_id)
    return None


def record_shortage(tx: Transaction, full: Shortage | SeatsFull) -> None:
    """Add an audit entry at most once an hour, since a refused device keeps asking."""
    if Limit("seats full", full.licence_id, maximum=1, seconds=HOUR).is_first(tx):
        tx.audit("seats.full", full.licence_id, seats=full.usage.seats)


def take(
    tx: Transaction, licence: Licence, description: Description, *, ephemeral: bool = False
) -> None:
    """Give the device a seat, unless it has one. Raises `Denied` if none is free.

    A known device keeps its name, since the owner may have chosen it.
    """
    if full := claim(tx, licence, description.id):
        raise full
    seen: dict[str, object] = {"enabled": True, "switched_off": False, "ephemeral": ephemeral}
    seen["system"] = description.system
    first = {"licence_id": licence.id, "id": description.id, "name": description.name.strip()}
    times = {"created_at": tx.now, "lease_until": 0, "runs_until": 0, "offline_until": 0}
    insert = tx.upsert(devices).values(**first, **seen, **times, last_seen=tx.now)
    known = seen | holding.seen_at(tx.now)
    tx.db.execute(insert.on_conflict_do_update(index_elements=["licence_id", "id"], set_=known))


def switch(tx: Transaction, licence: Licence, device: DeviceRow, on: bool) -> None:
    """Raises `UsageError` for switching on a deactivated device, and `Denied` with no free seat."""
    if on and not device.activated:
        raise UsageError(
            f"{device.name} was deactivated, so it can't use a seat.",
            "Run `veizik activate` on it.",
        )
    if device.enabled == on:
        return
    if on and (full := claim(tx, licence, device.id)):
        raise full
    update(tx, licence.id, device.id, enabled=on, switched_off=not on)
    action = "device.switched_on" if on else "device.switched_off"
    tx.audit(action, licence.id, device=device.id, name=device.name)


def switch_off_each(tx: Transaction, licence: Licence, which: holding.Condition) -> list[str]:
    """Switch off the selected devices that are on, and return their ids."""
    found = _read(tx, _select(tx, licence).where(which, devices.c.enabled).order_by(devices.c.id))
    for device in found:
        switch(tx, licence, device, False)
    return [device.id for device in found]


def return_air_gap_seat(tx: Transaction, licence: Licence, device: DeviceRow) -> None:
    """Switch an air-gapped device off and free its seat, on the owner's word that it has stopped.

    Its lease can't be taken back, so that counts as unreturned until it ends, whatever the device's
    key does later. Raises `UsageError` if the licence has no room for another unreturned lease.
    """
    if not device.offline_until:
        raise UsageError(f"{device.name} holds no air-gap seat.", "Switch it off instead.")
    counted = usage(tx, licence)
    if counted.unreturned >= counted.unreturned_allowed:
        raise UsageError(
            f"Returning the seat of {device.name} would free none, because the licence already has "
            f"{counted.unreturned:,} leases that are not returned and could still be in use.",
            ask_vendor("Wait for one of them to end, or ask the vendor to release them."),
        )
    switch(tx, licence, device, False)
    until = holding.later(
        devices.c.returned_until, device.offline_until + licence.terms.grace_seconds
    )
    update(tx, licence.id, device.id, offline_until=0, returned_until=until)
    tx.audit("device.seat_returned", licence.id, device=device.id, name=device.name)


def rename(tx: Transaction, licence: Licence, device: DeviceRow, name: str) -> None:
    name = checked_name(name, "A device's name")
    if name != device.name:
        update(tx, licence.id, device.id, name=name)
        tx.audit("device.renamed", licence.id, device=device.id, name=name, was=device.name)


def remove(tx: Transaction, licence: Licence, device: DeviceRow) -> None:
    """Forget a deactivated device. Raises `UsageError` if it could still be running."""
    if not device.removable:
        raise UsageError(
            f"{device.name} is activated or still has a lease, so it can't be removed.",
            "Switch it off instead.",
        )
    tx.db.execute(sa.delete(devices).where(is_device(licence.id, device.id)))
    tx.audit("device.removed", licence.id, device=device.id, name=device.name)


def switch_off_surplus(tx: Transaction, licence: Licence) -> list[DeviceRow]:
    """Switch off and return the devices that exceed the seats.

    Containers go first, since they restart by themselves. Then go the devices seen longest ago.
    """
    air_gapped = devices.c.offline_until > tx.now
    order = (air_gapped.desc(), devices.c.ephemeral, devices.c.last_seen.desc(), devices.c.id)
    holders = _select(tx, licence).where(_holds_seat(tx, licence)).order_by(*order)
    extra = [found for found in _read(tx, holders.offset(licence.terms.seats)) if found.enabled]
    for device in extra:
        switch(tx, licence, device, False)
    _reclaim_for_good(tx, licence, keep=licence.terms.seats)
    return extra


def unreturned_ids(tx: Transaction, licence: Licence) -> list[str]:
    query = sa.select(devices.c.id).where(_belongs_to(licence), _has_unreturned_lease(tx, licence))
    return list(tx.db.scalars(query))


def is_device(licence_id: str, device_id: str) -> holding.Condition:
    return (devices.c.licence_id == licence_id) & (devices.c.id == device_id)


def update(tx: Transaction, licence_id: str, device_id: str, **values: object) -> None:
    tx.db.execute(sa.update(devices).where(is_device(licence_id, device_id)).values(values))


def _keeps_seat(tx: Transaction, licence: Licence, device_id: str) -> bool:
    """Return whether the device is on and holds a seat.

    One that is off can hold a seat too many, if the seats were cut during its air-gap lease.
    """
    device = get(tx, licence, device_id)
    return device is not None and device.enabled and device.holds_seat


def _reclaim_for_good(tx: Transaction, licence: Licence, *, keep: int, without: str = "") -> None:
    """Clear the ends of ended leases, so that at most `keep` devices hold a seat at any time.

    A lease may only seem ended because the clock is wrong. Once the clock was right again, its
    device would hold a seat that another had been given, and both would renew for ever.
    """
    reclaimable = _belongs_to(licence) & holding.reclaimable(licence.terms.reclaim)
    if not tx.db.scalar(sa.select(sa.exists().where(reclaimable))):
        return
    held = _holds_seat(tx, licence)
    could_hold = held | (devices.c.enabled & (devices.c.lease_until > 0))
    surplus = (
        sa.select(devices.c.id)
        .where(_belongs_to(licence), could_hold, devices.c.id != without)
        .order_by(held.desc(), devices.c.last_seen.desc())
        .offset(keep)
    )
    which = reclaimable & devices.c.id.in_(surplus)
    tx.db.execute(sa.update(devices).where(which).values(lease_until=0))


def _belongs_to(licence: Licence) -> sa.ColumnElement[bool]:
    return devices.c.licence_id == licence.id


def _folded(name: str) -> str:
    """Return a name without its letter case. SQL can't do this alike on both databases."""
    return unicodedata.normalize("NFKC", name).casefold()


def _has_key() -> sa.Exists:
    keys = device_keys.c
    return sa.exists().where(
        keys.licence_id == devices.c.licence_id, keys.device_id == devices.c.id
    )


def _holds_seat(tx: Transaction, licence: Licence) -> sa.ColumnElement[bool]:
    return holding.holds_seat(tx, licence.terms.reclaim)


def _has_unreturned_lease(tx: Transaction, licence: Licence) -> sa.ColumnElement[bool]:
    return holding.has_unreturned_lease(tx, licence.terms.reclaim) | (_stale_copies(tx) > 0)


def _stale_copies(tx: Transaction) -> sa.ScalarSelect[int]:
    copy = schema.copies.c
    return holding.count_copies(
        tx, copy.licence_id == devices.c.licence_id, copy.device_id == devices.c.id
    )


def _select(tx: Transaction, licence: Licence) -> sa.Select[*tuple[Any, ...]]:
    """Select the fields of `DeviceRow`. An end time that has passed reads as None."""
    stored = devices.c["id", "name", "system", "enabled", "last_seen", "versions", "ephemeral"]
    runs_until = holding.later(devices.c.runs_until, devices.c.returned_until)
    ends = {"runs_until": runs_until, "offline_until": devices.c.offline_until}
    future = (sa.case((end > tx.now, end)).label(name) for name, end in ends.items())
    holds_seat = _holds_seat(tx, licence).label("holds_seat")
    activated = _has_key().label("activated")
    copies = _stale_copies(tx).label("stale_copies")
    return sa.select(*stored, holds_seat, *future, activated, copies).where(_belongs_to(licence))


def _read(tx: Transaction, query: sa.Select[*tuple[Any, ...]]) -> list[DeviceRow]:
    return [DeviceRow(**row) for row in tx.db.execute(query).mappings()]
