"""Renews a lease and checks the source in a process of its own, so that no start waits for them."""

import logging
import threading
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path

from veizik.device.licensee import Licensee
from veizik.device.update_check import UpdateCheck
from veizik.site import Site
from veizik.site.installed_client import hold_client
from veizik_base.platform.processes import python_command, start_detached
from veizik_installer.store import Store

_LOG = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 60


def renew_in_background(licensee: Licensee) -> None:
    _LOG.debug("The lease is due for renewal, which a background process will do.")
    _start(_renew, licensee)


def check_in_background(licensee: Licensee) -> None:
    _LOG.debug("An update check is due, which a background process will make.")
    _start(_check, licensee)


def _start(function: Callable[..., None], licensee: Licensee) -> None:
    arguments = (licensee.root_sha256, *(str(each.absolute()) for each in astuple(licensee.site)))
    if licensee.ephemeral:  # No other process has this seat, and none may outlive it.
        threading.Thread(target=function, args=arguments, daemon=True).start()
        return
    try:
        start_detached(python_command(function, *arguments))
    except OSError as cause:
        _LOG.debug("That process did not start, so a later start will try again: %s", cause)


def _renew(root_sha256: str, *folders: str) -> None:
    hold_client()
    site = Site(*map(Path, folders))
    if publisher := Store(site.data).publisher(root_sha256).read():
        licensee = Licensee.of(site, publisher)
        standing = licensee.records.standing()
        if standing.wants_renewal:
            standing, _ = licensee.try_renewal(standing, _TIMEOUT_SECONDS)
        if licensee.update_check.claim(standing.lease):
            _check(root_sha256, *folders)


def _check(root_sha256: str, *folders: str) -> None:
    hold_client()
    UpdateCheck(Site(*map(Path, folders)), root_sha256).run(_TIMEOUT_SECONDS)
