"""Fetches a private model's files from the addresses that the licence service gives out.

Each connection asks for a new address, so a download outlives any one of them. An address's query
is a secret. It is passed apart from the rest, and never reaches a message or a log.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from veizik.device.lease import enrolled
from veizik.device.licensee import Licensee
from veizik.site import Site
from veizik_base.errors import NotAllowedError, UnavailableError
from veizik_base.hints import ask_vendor
from veizik_installer import web
from veizik_installer.addresses import is_safe_url
from veizik_installer.download import Body, Remote, StatusError, WebFile
from veizik_installer.store import Licensor
from veizik_licensing.device.client import UnreachableError
from veizik_manifests.keys import PrivateKey

# Stores differ in how they refuse an address that has expired.
_EXPIRED_STATUSES = (400, 401, 403, 410)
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


@dataclass(frozen=True)
class _PrivateFile:
    licensee: Licensee
    key: PrivateKey
    model: str
    version: str
    sha256: str

    @property
    def address(self) -> str:
        return f"{self.model} {self.version} (file {self.sha256[:12]})"

    @contextmanager
    def open(self, offset: int) -> Iterator[Body]:
        place, _, query = self._ask_for_address().partition("?")
        if not is_safe_url(place) or not place.isprintable():
            raise UnavailableError(
                f"The licence service's address for {self.address} is not HTTPS.", _TELL_VENDOR
            )
        with closing(web.Client()) as client, ExitStack() as stack:
            try:
                body = stack.enter_context(WebFile(client, place, secret_query=query).open(offset))
            except StatusError as refusal:
                expired = refusal.status in _EXPIRED_STATUSES
                kind = web.TransientError if expired else UnavailableError
                raise kind(refusal.message, _TELL_VENDOR) from None
            yield body

    def _ask_for_address(self) -> str:
        wanted = {"model": self.model, "version": self.version, "sha256": self.sha256}
        try:
            with self.licensee.connect() as client:
                return client.download_address(self.key, wanted)
        except UnreachableError as error:  # The service may be restarting.
            raise web.TransientError(error.message, error.hint) from error
