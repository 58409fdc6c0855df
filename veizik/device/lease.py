"""Requires a lease at each start. A valid lease needs neither the network nor the keyring."""

import logging
import os

from veizik.device.licensee import Licensee
from veizik.device.places import TOKEN_FILE
from veizik.site.home import Home
from veizik_base.errors import NotAllowedError
from veizik_base.report import SILENT, Reporter
from veizik_installer.store import Installed, Licensor
from veizik_licensing.lease import Lease
from veizik_licensing.standing import Standing

_LOG = logging.getLogger(__name__)
_START_TIMEOUT_SECONDS = 5


def require_lease(
    home: Home, installed: Installed, models: tuple[str, ...], reporter: Reporter = SILENT
) -> Lease:
    """Return a lease that covers `models`, renewing it first if it has run out.

    Raises NotActivatedError without a usable lease, and NotAllowedError if the licence forbids it.
    """
    with installed.product.adding_contact():
        licensee = enrolled(home, installed, reporter)
    standing, failure = licensee.standing(), ""
    # The vendor may have added the model since this lease was given.
    held = standing.lease
    outside = held and not held.offline and not all(map(held.covers, models))
    if standing.state in ("grace", "expired", "refused") or outside:
        _LOG.debug("Renewing before the start. The lease's state is %s.", standing.state)
        standing, failure = licensee.try_renewal(standing, _START_TIMEOUT_SECONDS)
    elif standing.wants_renewal and licensee.records.claim_renewal(standing):
        from veizik.device.background import renew_in_background

        renew_in_background(licensee)
    _check_source_if_due(licensee, standing)

    if failure and not standing.usable:
        reporter.note(failure)
    with installed.product.adding_contact():
        lease = standing.require()
        if model := next((name for name in models if not lease.covers(name)), None):
            raise NotAllowedError(
                f"The {lease.plan} plan does not cover {model}. It covers {lease.coverage}.",
                "Choose one of those, or ask the vendor to add it.",
            )
    _warn(standing, failure, installed, reporter)
    return lease


def enrolled(home: Home, publisher: Licensor, reporter: Reporter = SILENT) -> Licensee:
    """Return this device, once it has enrolled if VEIZIK_TOKEN_FILE is set and it needs to."""
    if os.environ.get(TOKEN_FILE):
        from veizik.device.enrolment import enrol_if_needed

        enrol_if_needed(home, publisher, reporter)
    return Licensee.of(home, publisher)


def renew_if_due(home: Home, installed: Installed, reporter: Reporter = SILENT) -> None:
    """Renew a long-running process's lease if it is due. A failure only gives a warning."""
    licensee = Licensee.of(home, installed)
    standing = licensee.standing()
    if standing.wants_renewal and licensee.records.claim_renewal(standing):
        standing, failure = licensee.try_renewal(standing, 30)
        _warn(standing, failure, installed, reporter)
    elif standing.state == "grace" and (licensee.read_only or licensee.ephemeral):
        _warn(standing, "", installed, reporter)  # A timer or a thread makes the attempts.
    _check_source_if_due(licensee, standing)


def _check_source_if_due(licensee: Licensee, standing: Standing) -> None:
    if not licensee.read_only and licensee.update_check.claim(standing.lease):
        from veizik.device.background import check_in_background

        check_in_background(licensee)


def _warn(standing: Standing, failure: str, installed: Installed, reporter: Reporter) -> None:
    if standing.state != "active":
        hint = installed.product.with_contact(standing.hint)
        reporter.warn(" ".join(filter(None, (standing.message, failure, hint))))
    if standing.expiry_notice:
        reporter.warn(installed.product.with_contact(standing.expiry_notice))
