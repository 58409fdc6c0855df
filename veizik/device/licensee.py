"""This device as a customer of one publisher: its records, and the way to the licence service."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from veizik.device.update_check import UpdateCheck
from veizik.guard.lease import lease_records
from veizik.site import EMBEDDED_SERVICE, TOKEN_FILE, Site
from veizik_base.errors import (
    InputError,
    IntegrityError,
    MachineError,
    NotActivatedError,
    UsageError,
    VeizikError,
)
from veizik_base.hints import sentences
from veizik_installer.store import Licensor, Store
from veizik_licensing.device.records import Records
from veizik_licensing.standing import Standing

if TYPE_CHECKING:
    from veizik_licensing.device.activation import Device
    from veizik_licensing.device.client import Client
    from veizik_licensing.device.keystore import Place
    from veizik_licensing.versions import Versions

_LOG = logging.getLogger(__name__)
_EPHEMERAL_RENEWAL_SECONDS = 10
# This is long enough to type a password into the keyring's own unlock dialogue.
_CHOSEN_KEYRING_SECONDS = 30


@dataclass(frozen=True)
class Licensee:
    """This device's lease and key for one publisher, and that publisher's licence service."""

    records: Records
    service: str
    site: Site
    root_sha256: str
    ephemeral: bool = False  # true if the seat is this process's own

    @classmethod
    def of(cls, site: Site, publisher: Licensor) -> Licensee:
        records = lease_records(site, publisher, create_id=True)
        return cls(records, publisher.licence_service, site, publisher.root_sha256, site.ephemeral)

    @classmethod
    def current(cls, site: Site) -> Licensee:
        """Use the installed engine's publisher, even if that engine is withdrawn."""
        store = Store(site.data)
        return cls.of(site, store.installed() or store.require())

    @property
    def self_signed(self) -> bool:
        return self.service == EMBEDDED_SERVICE

    @property
    def update_check(self) -> UpdateCheck:
        return UpdateCheck(self.site, self.root_sha256)

    @property
    def read_only(self) -> bool:
        """Whether the lease is the system install's, and this is not its administrator."""
        return self.records.own_clock is not None

    def require_writable(self) -> None:
        """Raise UsageError if only the administrator may change this lease."""
        if self.read_only:
            raise UsageError(
                "This machine has one licence for every account, which only root may change.",
                "Ask an administrator to run this command with sudo and --system.",
            )

    def key_place(self, wanted: Place | None) -> Place | None:
        """Return where the key is to go. A timer or a container has no keyring."""
        if not self.records.shared and not self.ephemeral:
            return wanted
        if wanted == "keyring":
            raise UsageError(
                "A system install keeps its key in a file, so that a timer can renew the lease.",
                "Leave out --key-store.",
            )
        return "file"

    def device(self, place: Place | None = None) -> Device:
        from veizik_licensing.device.activation import Device

        self.require_writable()
        # The embedded publisher changes its index only when this machine tells it to.
        if self.self_signed:
            device = Device(self.records)
        else:
            device = Device(self.records, self.versions, lambda _: self.update_check.request())
        if place == "keyring":
            device.keys.timeout_seconds = _CHOSEN_KEYRING_SECONDS
        return device

    def versions(self) -> Versions | None:
        """Return what this device reports to the service, or None if it is to report nothing."""
        from veizik import __version__
        from veizik_licensing.versions import MAX_MODELS, Versions

        try:
            if not self.site.config.report_versions:
                return None
            installed = Store(self.site.data).installed()
        except VeizikError as error:
            _LOG.debug("No versions are reported. %s", error.message)
            return None
        if installed is None or installed.root_sha256 != self.root_sha256:
            return Versions(veizik=__version__)
        models = dict(list(installed.model_versions.items())[:MAX_MODELS])
        return Versions(veizik=__version__, engine=installed.pack.version, models=models)

    @contextmanager
    def connect(self, timeout: float = 30) -> Iterator[Client]:
        """Yield a client of the licence service. The embedded service runs until the block ends."""
        from veizik_licensing.device.client import Client

        if not self.self_signed:
            with Client(self.service, timeout) as client:
                yield client
            return
        from veizik.device.embedded import running_daemon

        with running_daemon(self.site.embedded_licensing) as url, Client(url) as client:
            yield client

    def enrol(self, *, unless_active: bool = False) -> Standing:
        """Ask for a seat with VEIZIK_TOKEN_FILE. Raises InputError if its token changed kind."""
        from veizik.device import ephemeral
        from veizik.device.token_file import current_token

        token = current_token()
        if token.ephemeral != self.ephemeral:
            raise InputError(
                f"{TOKEN_FILE} now holds another kind of token.", "Start this command again."
            )

        def ask() -> Standing:
            with self.connect() as client:
                place = self.key_place(None)
                return self.device().enrol(client, token.text, place, unless_active=unless_active)

        if self.ephemeral:
            with ephemeral.taking_seat(self.records.folder, self.connect, self._renew_if_due):
                return ask()
        try:
            return ask()
        except MachineError as error:
            hint = sentences(
                error.hint, "On a read-only system, use a token made with --ephemeral."
            )
            raise MachineError(error.message, hint) from error

    def _renew_if_due(self) -> None:
        standing = self.records.standing()
        if standing.wants_renewal and self.records.claim_renewal(standing):
            self.try_renewal(standing, _EPHEMERAL_RENEWAL_SECONDS)

    def try_renewal(self, seen: Standing, seconds: float) -> tuple[Standing, str]:
        """Renew within `seconds`. Return the new standing, and the reason if renewing failed.

        If trying again can't help, the standing's hint becomes the step that can.
        """
        if self.read_only:
            return seen, ""
        from veizik_base.timeouts import within

        device, remedy = self.device(), ""

        def renew() -> None:
            try:
                with self.connect(seconds) as client:
                    device.renew(client, unless_newer_than=seen)
            except NotActivatedError:
                # The service forgets a device that it has not seen for long, as after an outage.
                if not os.environ.get(TOKEN_FILE) or seen.reason == "device_off":
                    raise
                self.enrol()

        try:
            if self.self_signed:
                renew()
            else:
                within(seconds, renew)
            return self.records.standing(), ""
        except TimeoutError:
            failure = f"The licence service at {self.service} did not answer in time."
        except VeizikError as error:
            failure = error.message
            if isinstance(error, NotActivatedError | IntegrityError):
                remedy = error.hint
        _LOG.debug("Renewing failed: %s", failure)
        standing = self.records.standing()
        if remedy and standing.hint and not (standing.lease and standing.lease.offline):
            standing = replace(standing, hint=remedy)
        return standing, failure
