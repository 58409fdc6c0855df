"""Words a hint for this site: which commands exist, who may run them, and who gives support."""

from contextlib import suppress

from veizik.site import Site
from veizik.site.client import Client, running_client
from veizik.site.policy import FOLLOW_POLICY
from veizik_base.errors import VeizikError
from veizik_base.hints import (
    Hint,
    InstallCommand,
    LicenceCommand,
    NotInClient,
    Sentences,
    Support,
    parts_of,
    run,
)
from veizik_installer.store import HOW_TO_INSTALL, Store


def word(site: Site, advice: str, *, support: bool = True) -> str:
    """Return plain text, which a second call leaves as it is.

    Without `support`, the installed engine's vendor is not named.
    """
    if isinstance(advice, Sentences):
        return advice.separator.join(word(site, text, support=support) for text in advice.texts)
    if not isinstance(advice, Hint):
        return advice
    with suppress(VeizikError):  # The commands that need a damaged policy report it.
        advice = _within_policy(site, advice)
    if client := running_client():
        advice = _for_client(client, advice)
    parts = parts_of(advice)
    changes_seat = any(isinstance(part, LicenceCommand) for part in parts)
    if changes_seat and site.ephemeral:
        return "This process renews by itself once the licence service gives it a lease."
    if site.system:
        preface = "An administrator must do this. " if changes_seat and site.read_only else ""
        advice = Hint(preface, *map(_as_root, parts))
    if support and any(isinstance(part, Support) for part in parts):
        with suppress(VeizikError):
            advice = Store(site.data).licensor().product.with_support(advice)
    return str(advice)


def _for_client(client: Client, advice: str) -> str:
    if advice is HOW_TO_INSTALL:
        with suppress(VeizikError):  # `verify` reports a damaged record.
            if client.source:
                return run(InstallCommand("install"))
        rest = ". If it knows no source, add --source with your vendor's address."
        return run(InstallCommand("install"), rest)
    return Hint(*(part for part in parts_of(advice) if not isinstance(part, NotInClient)))


def _as_root(part: str) -> str:
    if isinstance(part, InstallCommand | LicenceCommand):
        return f"`sudo veizik {part.arguments} --system`"
    return part


def _within_policy(site: Site, advice: str) -> str:
    """Replace advice about installing that the policy makes needless or forbids."""
    first, *_ = *parts_of(advice), ""
    chooses_version = isinstance(first, InstallCommand) and "--version" in first.arguments
    if chooses_version and (policy := site.policy).version:
        return policy.version_notice
    if advice is HOW_TO_INSTALL and (policy := site.policy).source and policy.root_sha256:
        return FOLLOW_POLICY
    return advice
