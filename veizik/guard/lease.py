"""Decides whether the stored lease lets this device run a model now."""

from veizik.site import Site
from veizik_base.errors import NotAllowedError
from veizik_base.hints import ask_vendor
from veizik_installer.store import Licensor
from veizik_licensing.device.identity import Identity
from veizik_licensing.device.records import Records
from veizik_licensing.lease import Lease
from veizik_licensing.standing import Standing


def lease_records(site: Site, publisher: Licensor, *, create_id: bool = False) -> Records:
    """Return this device's lease for one publisher, whose pinned key must have signed it."""
    shared = site.system and not site.ephemeral
    read_only = shared and site.read_only
    identity = Identity.locate(site.licence_state, create=create_id and not read_only)
    return Records(
        identity.folder / publisher.root_sha256,
        identity.id,
        publisher.licence_key,
        revoked_keys=publisher.revoked_signing_keys,
        shared=shared,
        # The id keeps apart the machines that share an account's home folder.
        own_clock=site.state / "clocks" / f"{identity.id}.json" if read_only else None,
    )


def require_cover(standing: Standing, names: tuple[str, ...]) -> Lease:
    """Raise NotActivatedError without a usable lease, and NotAllowedError if it omits a name."""
    lease = standing.require()
    for name in names:
        if not lease.covers(name):
            raise NotAllowedError(
                f"The {lease.plan} plan does not cover {name}. It covers {lease.coverage}.",
                ask_vendor("Choose one of those, or ask the vendor to add it."),
            )
    return lease
