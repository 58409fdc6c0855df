"""Enrols this device by itself, with the token that VEIZIK_TOKEN_FILE names."""

import logging

from veizik.device.licensee import Licensee
from veizik.device.token_file import current_token
from veizik.site import TOKEN_FILE, Site
from veizik_base.errors import InputError, UnavailableError
from veizik_base.report import Reporter
from veizik_installer.store import Licensor

_LOG = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 60


def enrol_if_needed(site: Site, publisher: Licensor, reporter: Reporter) -> None:
    """Take a seat, unless this device is activated or its licence is the administrator's.

    An ephemeral token gives this process a seat of its own, whatever the account holds.
    """
    if not site.ephemeral:
        try:
            token = current_token()
        except InputError as error:
            # An administrator may delete the file once the machine has enrolled.
            if Licensee.of(site, publisher).records.standing().state == "inactive":
                raise
            _LOG.debug("This device is activated, so it needs no token. %s", error.message)
            return
        if token.ephemeral:
            from veizik.device import ephemeral

            ephemeral.begin()
    licensee = Licensee.of(site, publisher)
    if licensee.records.standing().state != "inactive":
        return
    if licensee.read_only:
        reporter.note(f"On a system install, {TOKEN_FILE} works only with an ephemeral token.")
        return
    from veizik_base.timeouts import within

    try:
        # In a thread of its own, the request is not cut short by a signal. So its seat is returned.
        standing = within(_TIMEOUT_SECONDS, lambda: licensee.enrol(unless_active=True))
    except TimeoutError:
        raise UnavailableError(
            f"The licence service at {licensee.service} did not answer in time.",
            "Check the network and any proxy, then try again.",
        ) from None
    if lease := standing.lease:
        how_long = ", until this process ends" if licensee.ephemeral else ""
        reporter.note(f"Enrolled on the {lease.plan} plan as device {lease.device_id}{how_long}.")
