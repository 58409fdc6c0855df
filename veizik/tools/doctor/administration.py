"""Checks the administrator's policy and the system install, for `veizik doctor`."""

import os
from collections.abc import Iterator
from contextlib import suppress

from veizik.guard.engine import current_catalogue
from veizik.library.library import known_models
from veizik.library.store import WeightsStore
from veizik.model.catalogue import names_of
from veizik.site import syslog, systemd
from veizik.site.config import load_policy
from veizik.site.home import POLICY_FILE, SYSTEM_MARKER, Home
from veizik.site.system import closed_to_others
from veizik.tools.doctor.check import Check
from veizik_base.errors import VeizikError
from veizik_installer.store import Installed


def check_administration(home: Home, installed: Installed | None) -> Iterator[Check]:
    """Yield nothing on a machine that has neither."""
    yield from _policy(home, installed)
    if home.system and not systemd.timer_is_enabled():
        remedy = "Run `sudo veizik install --system`, unless cron renews the lease."
        yield Check("renewal timer", "warning", "it is not enabled", remedy)
    elif not home.system and os.path.exists(SYSTEM_MARKER):  # noqa: PTH110
        detail = "this account's own engine is used in its place"
        remedy = "To use the system's, run `veizik uninstall --weights --activation`."
        yield Check("system install", "warning", detail, remedy)


def _policy(home: Home, installed: Installed | None) -> Iterator[Check]:
    try:
        if not (policy := load_policy()):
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
    if installed and (unknown := _unknown_models(home, policy.models or ())):
        detail = f"no model here is named {', '.join(unknown)}"
        remedy = "Check the spelling with `veizik models`, unless that is an import to come."
        yield Check("policy models", "warning", detail, remedy)
    if policy.syslog and not syslog.SOCKET.is_socket():
        detail = f"there is no socket {syslog.SOCKET}, so starts are not logged"
        yield Check("syslog", "warning", detail, "Start journald or another syslog daemon.")


def _unknown_models(home: Home, listed: tuple[str, ...]) -> list[str]:
    """Return the names that are neither a model's nor of the form OWNER/REPO."""
    with suppress(VeizikError):  # The engine's own check reports this.
        models = known_models(current_catalogue(home), WeightsStore(home)) if listed else []
        known = {name for model in models for name in names_of(model)}
        return [name for name in listed if name.casefold() not in known and "/" not in name]
    return []
