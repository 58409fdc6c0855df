"""Decides, by config.toml and the policy, whether a child that opens weights is confined."""

from veizik.site import Site
from veizik_base.platform.sandbox import Access


def confinement(site: Site, access: Access) -> Access | None:
    """Return `access`, or None if the sandbox is off. Raise NotAllowedError if it may not be."""
    sandbox = site.config.sandbox
    site.policy.require_confinement(sandbox=sandbox)
    return access if sandbox else None
