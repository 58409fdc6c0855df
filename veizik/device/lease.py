"""Gets a lease before each start, by enrolling or renewing. A valid lease needs no network."""

import logging
import os

from veizik.device.licensee import Licensee
from veizik.guard.lease import require_cover
from veizik.site import TOKEN_FILE, Site
from veizik_base.hints import sentences
from veizik_base.report import SILENT, Reporter
from veizik_installer.store import Licensor
from veizik_licensing.lease import Lease
from veizik_licensing.standing import Standing

_LOG = logging.getLogger(__name__)
_START_TIMEOUT_SECONDS = 5


def obtain_lease(
    site: Site, publisher: Licensor, models: tuple[str, ...], reporter: Reporter = SILENT
) -> Lease:
    """Return a lease that covers `models`, renewing it first if it has run out.

    Raises NotActivatedError without a usable lease, and NotAllowedError if the licence forbids it.
    """
    licensee = enrolled(site, publisher, reporter)
    standing, failure = licensee.records.standing(), ""
    # The vendor may have added the model since this lease was given.
    held = standing.lease
    outside = held and not held.offline and not all(map(held.covers, models))
    if standing.state in ("grace", "expired", "refused") or outside:
        _LOG.debug("Renewing before the start. The lease's state is %s.", standing.state)
        standing, failure = licensee.try_renewal(standing, _START_TIMEOUT_SECONDS)
    elif standing.wants_renewal and licensee.records.claim_renewal(standing):
        from veizik.device.background import renew_in_background

        renew_in_background(licensee)
    _check_for_updates_if_due(licensee, standing)

    if failure and not standing.usable:
        reporter.note(failure)
    lease = require_cover(standing, models)
    _warn(standing, failure, reporter)
    return lease


def enrolled(site: Site, publisher: Licensor, reporter: Reporter = SILENT) -> Licensee:
    """Return this device, once it has enrolled if VEIZIK_TOKEN_FILE is set and it needs to."""
    if os.environ.get(TOKEN_FILE):
        from veizik.device.enrolment import enrol_if_needed

        enrol_if_needed(site, publisher, reporter)
    return Licensee.of(site, publisher)


def renew_if_due(site: Site, publisher: Licensor, reporter: Reporter = SILENT) -> None:
    """Renew a long-running process's lease if it is due. A failure only gives a warning."""
    licensee = Licensee.of(site, publisher)
    standing = licensee.records.standing()
    if standing.wants_renewal and licensee.records.claim_renewal(standing):
        standing, failure = licensee.try_renewal(standing, 30)
        _warn(standing, failure, reporter)
    elif standing.state == "grace" and (licensee.read_only or site.ephemeral):
        _warn(standing, "", reporter)  # A timer or a thread makes the attempts.
    _check_for_updates_if_due(licensee, standing)


def _check_for_updates_if_due(licensee: Licensee, standing: Standing) -> None:
    if not licensee.read_only and licensee.update_check.claim(standing.lease):
        from veizik.device.background import check_in_background

        check_in_background(licensee)


def _warn(standing: Standing, failure: str, reporter: Reporter) -> None:
    if standing.state != "active":
        reporter.warn(sentences(standing.message, failure, standing.hint))
    if standing.expiry_notice:
        reporter.warn(standing.expiry_notice)
