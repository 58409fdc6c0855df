"""Reads the state of this device's licence, for `status`, `activate` and `deactivate`."""

from dataclasses import dataclass
from typing import Any, Self

from veizik.device.licensee import Licensee
from veizik.site import Site
from veizik_base.times import iso_time
from veizik_installer.store import HOW_TO_INSTALL, Store
from veizik_licensing.device.identity import Identity
from veizik_licensing.standing import Standing, State

_RENEWAL_SECONDS = 30


@dataclass(frozen=True, kw_only=True)
class Status:
    """The fields are the keys of `status --json`. With no lease, the lease's terms are None."""

    state: State
    reason: str | None
    plan: str | None
    device_id: str
    expires_at: str | None
    grace_ends_at: str | None
    licence_expires_at: str | None
    licence_id: str | None
    owner: str | None
    seats: int | None
    models: tuple[str, ...] | None
    extra_models: tuple[str, ...] | None
    offline: bool | None
    self_signed: bool
    weights_check: str
    system: bool
    policy: dict[str, Any] | None

    @classmethod
    def of(cls, site: Site, standing: Standing, licensee: Licensee | None) -> Self:
        device = licensee.records.device_id if licensee else identity_of(site).id
        return cls(
            **describe(standing, device, licensee),
            policy=site.policy.to_json(),
            weights_check=site.config.weights_check,
            system=site.system,
        )


def read_standing(site: Site) -> tuple[Standing, Licensee | None]:
    """Judge the stored lease, with no network. There is no licensee without an engine."""
    if (installed := Store(site.data).installed()) is None:
        return Standing("inactive", "no_engine", "No engine is installed.", HOW_TO_INSTALL), None
    licensee = Licensee.of(site, installed)
    standing = licensee.records.standing()
    if licensee.self_signed and standing.state in ("grace", "expired"):
        standing, _ = licensee.try_renewal(standing, _RENEWAL_SECONDS)
    return standing, licensee


def identity_of(site: Site) -> Identity:
    return Identity.locate(site.install.state, create=not site.read_only)


def describe(standing: Standing, device: str, licensee: Licensee | None) -> dict[str, Any]:
    """Return the fields of a `Status` that are about the licence."""
    lease = standing.lease
    times = ("expires_at", "grace_ends_at", "licence_expires_at")
    terms = ("owner", "seats", "models", "extra_models", "offline")
    return {
        "state": standing.state,
        "reason": standing.reason or None,
        "plan": standing.plan,
        "device_id": device,
        "licence_id": standing.licence_id,
        **{name: iso_time(getattr(lease, name, None)) for name in times},
        **{name: getattr(lease, name, None) for name in terms},
        "self_signed": bool(licensee and licensee.self_signed),
    }
