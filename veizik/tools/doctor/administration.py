"""Checks the policy, the names in config.toml and the system install, for `veizik doctor`."""

import os
from collections.abc import Iterator
from contextlib import suppress

from veizik.guard.engine import known_models
from veizik.site import Site, systemd
from veizik.site.folders import POLICY_FILE, SYSTEM_MARKER
from veizik.tools.doctor.check import Check
from veizik_base.errors import VeizikError
from veizik_base.platform import syslog
from veizik_base.platform.accounts import closed_to_others
from veizik_installer.store import Installed


def check_administration(site: Site, installed: Installed | None) -> Iterator[Check]:
    """Yield nothing on a machine that has no policy, no system install and no misspelt name."""
    with suppress(VeizikError, OSError):  # The checks of the engine and the settings report this.
        config = site.config
        for detail in known_models(site).names.idle_tables(config) if config.models else ():
            remedy = "Check the spelling with `veizik models`, unless that is a model to come."
            yield Check("model settings", "warning", detail, remedy)
    yield from _policy(site, installed)
    if site.system and not systemd.timer_is_enabled():
        remedy = "Run `sudo veizik install --system`, unless cron renews the lease."
        yield Check("renewal timer", "warning", "it is not enabled", remedy)
    elif not site.system and os.path.exists(SYSTEM_MARKER):  # noqa: PTH110
        detail = "this account's own engine is used in its place"
        remedy = "To use the system's, run `veizik uninstall --weights --activation`."
        yield Check("system install", "warning", detail, remedy)


def _policy(site: Site, installed: Installed | None) -> Iterator[Check]:
    try:
        if not (policy := site.policy).path:
            return
        if installed:
            policy.require_engine(installed)
    except VeizikError as error:
        yield Check("policy", "failure", error.message, error.hint)
        return
    yield Check("policy", "pass", policy.summary())
    if closed := closed_to_others(POLICY_FILE):
        detail = f"other accounts can't read {POLICY_FILE}, so it stops their commands"
        yield Check("policy file", "warning", detail, f"chmod a+rX {closed}")
    if installed and policy.models and (unknown := _unknown_models(site, policy.models)):
        detail = f"no model here is named {', '.join(unknown)}"
        remedy = "Check the spelling with `veizik models`, unless that is an import to come."
        yield Check("policy models", "warning", detail, remedy)
    if policy.syslog and not syslog.is_listening():
        detail = f"there is no socket {syslog.SOCKET}, so starts are not logged"
        yield Check("syslog", "warning", detail, "Start journald or another syslog daemon.")


def _unknown_models(site: Site, listed: tuple[str, ...]) -> list[str]:
    """Return the names that are neither a model's nor of the form OWNER/REPO."""
    with suppress(VeizikError):  # The engine's own check reports this.
        names = known_models(site).names
        return [name for name in listed if "/" not in name and not names.meanings(name)]
    return []
