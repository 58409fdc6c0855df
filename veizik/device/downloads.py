"""Fetches a private model's files from the addresses that the licence service gives out.

The connections share an address until it expires, so a download outlives any one address. Its query
is a secret. It is passed apart from the rest, and never reaches a message or a log.
"""

import weakref
from functools import partial

import requests

from veizik.device.lease import enrolled
from veizik.device.licensee import Licensee
from veizik.site import Site
from veizik_base.errors import NotAllowedError, UnavailableError
from veizik_base.hints import ask_vendor
from veizik_installer import web
from veizik_installer.addresses import is_safe_url
from veizik_installer.download import EXPIRED_STATUSES, Send, WebFile
from veizik_installer.remote import Remote
from veizik_installer.store import Licensor
from veizik_licensing.device.client import UnreachableError
from veizik_manifests.keys import PrivateKey

_TELL_VENDOR = ask_vendor("Try again later. If it persists, tell the vendor.")


def private_file(site: Site, installed: Licensor, model: str, version: str, sha256: str) -> Remote:
    """Return the source of one file of a private model, for `download`.

    Raises NotActivatedError if this device is not activated. Opening the source raises
    NotAllowedError if the licence does not allow the download now.
    """
    licensee = enrolled(site, installed)
    if licensee.read_only:
        raise NotAllowedError(
            f"{model} is a private model, and only root has the key that fetches it.",
            f"Ask an administrator to run `sudo veizik pull {model} --system`.",
        )
    # Any other state is for the service to judge, since it may have changed.
    if (standing := licensee.records.standing()).state == "inactive":
        standing.require()
    return _PrivateFile(licensee, licensee.device().require_key(), model, version, sha256)


class _PrivateFile(WebFile):
    def __init__(
        self, licensee: Licensee, key: PrivateKey, model: str, version: str, sha256: str
    ) -> None:
        super().__init__(web.Client(), f"{model} {version} (file {sha256[:12]})")
        weakref.finalize(self, self.client.close)
        self._licensee, self._key = licensee, key
        self._wanted = {"model": model, "version": version, "sha256": sha256}

    def _locate(self) -> Send:
        place, _, query = self._ask_for_address().partition("?")
        if not is_safe_url(place) or not place.isprintable():
            raise UnavailableError(
                f"The licence service's address for {self.address} is not HTTPS.", _TELL_VENDOR
            )
        return partial(self.client.send, "GET", place, secret_query=query)

    def _status_error(self, response: requests.Response) -> UnavailableError:
        expired = response.status_code in EXPIRED_STATUSES
        kind = web.TransientError if expired else UnavailableError
        return kind(super()._status_error(response).message, _TELL_VENDOR)

    def _ask_for_address(self) -> str:
        try:
            with self._licensee.connect() as client:
                return client.download_address(self._key, self._wanted)
        except UnreachableError as error:  # The service may be restarting.
            raise web.TransientError(error.message, error.hint) from error
