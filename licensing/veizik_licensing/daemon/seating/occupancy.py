"""Describes the devices that fill a licence's seats, and what would free a seat."""

import json
from dataclasses import dataclass
from typing import Any

from veizik_base.hints import ask_vendor
from veizik_base.report import plural
from veizik_base.times import iso_time, show_relative, show_time
from veizik_licensing.daemon.problems import Denied
from veizik_licensing.protocol import show_unreturned

_MIN_UNRETURNED_ALLOWED = 3
_CAUSES = ("switched_off", "deactivated", "reclaimed", "air_gap", "stale_copy")


@dataclass(frozen=True)
class DeviceRow:
    """One device of a licence, as the database holds it."""

    id: str
    name: str
    system: str
    enabled: bool
    last_seen: int
    holds_seat: bool
    runs_until: int | None  # The end of its last lease and grace period, unless that has passed.
    offline_until: int | None
    activated: bool  # False once it has deactivated, which leaves it no key to renew with.
    versions: str = ""
    ephemeral: bool = False
    stale_copies: int = 0  # the leases that its clones or restored copies may still be running on

    @property
    def removable(self) -> bool:
        """Whether forgetting the device would lose no key, and no lease that still counts."""
        return not (self.activated or self.runs_until or self.offline_until)

    def as_json(self) -> dict[str, Any]:
        times = ("last_seen", "runs_until", "offline_until")
        values = {**vars(self), "versions": json.loads(self.versions or "null")}
        return values | {name: iso_time(getattr(self, name)) for name in times}


@dataclass(frozen=True)
class Usage:
    seats: int
    held: int = 0
    silent_containers: int = 0
    # The rest count unreturned leases, by cause.
    switched_off: int = 0
    deactivated: int = 0
    reclaimed: int = 0
    air_gap: int = 0
    stale_copy: int = 0

    @property
    def by_cause(self) -> dict[str, int]:
        return {cause: getattr(self, cause) for cause in _CAUSES}

    @property
    def unreturned(self) -> int:
        return sum(self.by_cause.values())

    @property
    def unreturned_text(self) -> str:
        return show_unreturned(self.by_cause)

    @property
    def unreturned_allowed(self) -> int:
        return max(self.seats, _MIN_UNRETURNED_ALLOWED)

    @property
    def used(self) -> int:
        return self.held + max(0, self.unreturned - self.unreturned_allowed)

    def as_json(self) -> dict[str, Any]:
        unreturned = {"unreturned_leases": self.unreturned, "unreturned_by_cause": self.by_cause}
        return {"seats_used": self.used, **unreturned}


class SeatsFull(Denied):
    def __init__(self, licence_id: str, usage: Usage, details: str, hint: str) -> None:
        message = f"The licence has {plural(usage.seats, 'seat')}, and none is free{details}"
        super().__init__("seats_full", message, hint)
        self.licence_id, self.usage = licence_id, usage

    def without_devices(self) -> "SeatsFull":
        """Return this denial for a caller that may not list the licence's devices."""
        hint = ask_vendor("Ask its owner to free one, or its vendor for more.")
        return SeatsFull(self.licence_id, self.usage, ".", hint)


@dataclass(frozen=True, kw_only=True)
class Shortage:
    """The devices that fill a licence's seats. Each list holds the few that were seen longest ago.

    `unreturned` is empty while the licence has room for another unreturned lease.
    """

    licence_id: str
    usage: Usage
    holders: list[DeviceRow]
    unreturned: list[DeviceRow]

    def frees_seat(self, holder: DeviceRow) -> bool:
        """Return whether switching this device off frees its seat at once."""
        stays_counted = holder.runs_until and self.unreturned and not holder.ephemeral
        return not holder.offline_until and not stays_counted

    @property
    def can_switch_off(self) -> bool:
        return any(map(self.frees_seat, self.holders))

    @property
    def advice(self) -> str:
        """Say what to do when no device can be switched off to free a seat."""
        if self.usage.used == self.usage.held and all(it.offline_until for it in self.holders):
            return ask_vendor(
                "An air-gapped device keeps its seat even when it is off. "
                "Return its seat on the licence's pages, "
                "or ask the vendor to release it, or for more seats."
            )
        then = ", and then switch a device off" if self.usage.held >= self.usage.seats else ""
        return ask_vendor(
            "Too many leases are unreturned, so switching a device off frees no seat. "
            f"Wait for the leases to end or ask the vendor to release them{then}."
        )

    def denial(self, now: int) -> SeatsFull:
        def listed(devices: list[DeviceRow], total: int = 0) -> list[str]:
            more = [f"  and {total - len(devices):,} more"] if total > len(devices) else []
            return [f"  {it.id}  {it.name} ({it.system}; {_use(it, now)})" for it in devices] + more

        usage, hint = self.usage, self.advice
        lines = [":"]
        lines += listed(self.holders, usage.held)
        if self.unreturned:
            lines.append(f"Unreturned leases: {usage.unreturned_text}, including those of:")
            lines += listed(self.unreturned)
        if self.can_switch_off:
            # With no room for another unreturned lease, only some devices free a seat.
            which = next(filter(self.frees_seat, self.holders)).id if self.unreturned else "ID"
            hint = f"Free one with `veizik devices off {which} --key KEY --password-stdin`."
        denied = SeatsFull(self.licence_id, usage, "\n".join(lines), hint)
        denied.extra["devices"] = [device.as_json() for device in self.holders]
        return denied


def _use(device: DeviceRow, now: int) -> str:
    if device.offline_until:
        return f"air-gapped, so its seat stays taken until {show_time(device.offline_until)}"
    return f"last seen {show_relative(device.last_seen, now)}"
