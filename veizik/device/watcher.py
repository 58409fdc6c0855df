"""Keeps the lease of a long-running command renewed, and notices when it stops holding."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from veizik.device.lease import obtain_lease, renew_if_due
from veizik.device.licensee import Licensee
from veizik.guard.withdrawals import require_not_withdrawn
from veizik.model.model import Model
from veizik.site import Site
from veizik_base.errors import VeizikError
from veizik_base.report import Reporter
from veizik_installer.store import Installed, Store
from veizik_licensing.lease import Lease
from veizik_licensing.standing import Standing

_SECONDS_BETWEEN_CHECKS = 2
_SECONDS_BETWEEN_RENEWALS = 30  # while there is no usable lease
_SECONDS_BETWEEN_REMINDERS = 3600


class LeaseWatcher:
    """Watches the lease that covers `models`. It calls `warn` at most once an hour."""

    def __init__(
        self, site: Site, installed: Installed, models: tuple[str, ...], warn: Callable[[str], None]
    ) -> None:
        self._site, self._reporter = site, _Reminders(warn)
        self._closed = threading.Event()
        self.error: VeizikError | None = None  # why the lease did not hold at the last check
        self.held: Lease | None = None  # the stored lease at the last check
        self._trusted = range(0)  # the clock's seconds for which the last check still speaks
        self.follow(installed, models)

    @property
    def overdue(self) -> bool:
        """Whether `error` may be out of date, as it is after a suspension or at the lease's end."""
        return int(time.time()) not in self._trusted

    def follow(self, installed: Installed, models: tuple[str, ...]) -> None:
        """Watch the lease for an engine that has just been started."""
        self._running, self._models = installed, models

    def require(self) -> None:
        """Check now, and raise as `obtain_lease` does. A valid lease needs no network."""
        if not self._holds():
            obtain_lease(self._site, self._latest_install(), self._models, self._reporter)

    def require_running(self, model: Model) -> None:
        """Do as `require` does, and raise UnavailableError if the engine or model is withdrawn."""
        require_not_withdrawn(self._site, self._running, *model.versions)
        self.require()

    def watch(self, on_change: Callable[[VeizikError | None], None] = lambda error: None) -> None:
        """Renew, check for updates and check the lease until closed.

        It calls `on_change` when the lease stops or starts holding.
        """
        ask_at = 0.0
        while not self._closed.wait(_SECONDS_BETWEEN_CHECKS):
            before = self.error
            try:
                renew_if_due(self._site, self._latest_install(), self._reporter)
                if not self._holds():
                    if before and time.monotonic() < ask_at:
                        continue
                    ask_at = time.monotonic() + _SECONDS_BETWEEN_RENEWALS
                    self.require()
                self.error = None
            except VeizikError as error:
                self.error = error
            if (before is None) != (self.error is None):
                on_change(self.error)

    def close(self) -> None:
        self._closed.set()

    def _holds(self) -> bool:
        clock = int(time.time())
        standing = self._standing()
        if not (standing.lease and _covers(standing, self._models)):
            self._trusted = range(0)
            return False
        lease = standing.lease
        left = lease.grace_ends_at - standing.now
        self._trusted = range(clock, clock + int(min(left, 2 * _SECONDS_BETWEEN_CHECKS)))
        return True

    def covers(self, models: tuple[str, ...]) -> bool:
        """Return whether the stored lease is usable and covers those names. It needs no network."""
        return _covers(self._standing(), models)

    def _standing(self) -> Standing:
        # It is read each time, since another command may have renewed it or heard a refusal.
        standing = Licensee.of(self._site, self._latest_install()).records.standing()
        self.held = standing.lease
        return standing

    def _latest_install(self) -> Installed:
        """Return the newest install from the running engine's publisher.

        An update can change the licence service's address, but another publisher's engine must not.
        """
        with suppress(VeizikError):
            installed = Store(self._site.data).installed()
            if installed and installed.root_sha256 == self._running.root_sha256:
                return installed
        return self._running


def _covers(standing: Standing, models: tuple[str, ...]) -> bool:
    return standing.usable and all(map(standing.require().covers, models))


class _Reminders(Reporter):
    """Passes on at most one warning an hour."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._quiet_until = 0.0

    def warn(self, message: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _SECONDS_BETWEEN_REMINDERS
            self._warn(message)
