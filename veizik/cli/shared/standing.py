"""The JSON that `status`, `activate` and `deactivate` print about this device's licence."""

from __future__ import annotations

from typing import TYPE_CHECKING

from veizik_base.times import iso_time

if TYPE_CHECKING:
    from veizik.device.licensee import Licensee
    from veizik_licensing.standing import Standing


def describe(standing: Standing, device: str, licensee: Licensee | None) -> dict[str, object]:
    lease = standing.lease
    times = ("expires_at", "grace_ends_at", "licence_expires_at")
    terms = ("licence_id", "owner", "seats", "models", "extra_models", "offline")
    return {
        "state": standing.state,
        "reason": standing.reason or None,
        "plan": standing.plan,
        "device_id": device,
        **{name: iso_time(getattr(lease, name, None)) for name in times},
        **{name: getattr(lease, name, None) for name in terms},
        "self_signed": bool(licensee and licensee.self_signed),
    }
