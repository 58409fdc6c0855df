"""Checks the publisher's index for updates and withdrawals after a renewal, at most hourly.

A check stays due until one succeeds. A start leaves it to another process (see `background`), and
only reads the small files in `news/ROOT` beside the lease:

    due.json        a check is wanted, and when it was last tried
    latest.json     what the last check found
    mentioned.json  the updates that a start has already mentioned; each account keeps its own
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from veizik.guard.withdrawals import LATEST_FORMAT, update_check_folder
from veizik.site import Site
from veizik.site.client import running_client
from veizik_base.errors import MachineError, VeizikError
from veizik_base.hints import Hint, InstallCommand
from veizik_base.platform.locks import locked
from veizik_base.records import RecordFormat
from veizik_base.report import SILENT, Reporter
from veizik_base.schema import JsonReader, Schema
from veizik_base.times import HOUR
from veizik_installer.slots import CLIENT_KEY, VersionId, Withdrawals
from veizik_installer.store import Installed, Origin, PublisherFolder, Store
from veizik_licensing.device.records import retry_seconds
from veizik_licensing.lease import Lease

_LOG = logging.getLogger(__name__)
_Record = TypeVar("_Record", bound=Schema)


class Due(Schema, frozen=True):
    tried_at: int = 0


class Update(Schema, frozen=True):
    model: str  # empty for the engine, and CLIENT_KEY for the client
    installed: str
    offered: str


class Found(Schema, frozen=True):
    checked_at: int = 0
    updates: tuple[Update, ...] = ()
    withdrawn_client: str = ""  # the version that was in use, if it is withdrawn


class Latest(Found, frozen=True):
    unrecorded: Withdrawals = Withdrawals()  # for the guard, if the data folder can't be written


class _Mentioned(Schema, frozen=True):
    labels: tuple[str, ...] = ()


class _Version(Schema, frozen=True):
    version: int


class _TufMetadata(Schema, frozen=True):
    signed: _Version


class UpdateCheck:
    """This device's check of one publisher. A file that can't be read or written is passed over."""

    def __init__(self, site: Site, root_sha256: str) -> None:
        self._site, self._root_sha256 = site, root_sha256
        self.folder = update_check_folder(site, root_sha256)
        self._due, self._latest = self.folder / "due.json", self.folder / "latest.json"

    @property
    def due(self) -> Due | None:
        return _read(self._due, Due)

    @property
    def latest(self) -> Found:
        return _read(self._latest, Found, LATEST_FORMAT) or Found()

    def request(self) -> None:
        _write(self._due, Due())

    def claim(self, lease: Lease | None) -> bool:
        """Return whether a check is due and may be tried now, and if so record the attempt."""
        due, now = self.due, int(time.time())
        if due is None or lease is None or lease.offline:
            return False
        if (
            0 <= now - due.tried_at < retry_seconds(lease)
            or 0 <= now - self.latest.checked_at < HOUR
        ):
            return False
        return _write(self._due, Due(now))

    def run(self, seconds: float) -> None:
        """Check within `seconds`. After a failure, which is only logged, the check stays due."""
        from veizik_base.timeouts import within

        try:
            within(seconds, self._check)
        except (VeizikError, OSError, ValueError) as error:
            _LOG.debug("The source was not checked, and will be tried again: %s", error)

    def record(self, latest: Latest) -> None:
        """Store what a check found, after which none is due."""
        if _write(self._latest, latest, LATEST_FORMAT):
            self._due.unlink(missing_ok=True)

    def mention_updates(self, installed: Installed, reporter: Reporter) -> None:
        """Report each update that still waits, once. None waits for an engine that is held."""
        if reporter is SILENT:
            return
        latest, client = self.latest, ""
        with _passing_over():
            client = running.version if (running := running_client()) else ""
        if client and latest.withdrawn_client == client:
            text = f"The publisher has withdrawn client {client}. "
            reporter.warn(Hint(text, InstallCommand("update"), " replaces it."))
        if not (updates := latest.updates):
            return
        engine = "" if installed.held or self._site.policy.version else installed.pack.version
        versions = {
            key: it for key, it in installed.model_versions.items() if not installed.slot(key).held
        }
        versions |= {"": engine, CLIENT_KEY: client}
        waiting = [
            VersionId(it.model, it.offered).label
            for it in updates
            if versions.get(it.model) == it.installed
        ]
        own_folder = self._site.state / "news" / self._root_sha256
        path = (own_folder if self._site.read_only else self.folder) / "mentioned.json"
        mentioned = (_read(path, _Mentioned) or _Mentioned()).labels
        new = [label for label in waiting if label not in mentioned]
        if new and _write(path, _Mentioned(tuple(waiting))):
            text = f"An update is waiting: {', '.join(new)}. "
            reporter.note(Hint(text, InstallCommand("update"), " installs it."))

    def _check(self) -> None:
        from veizik.device import clients  # These are too slow for every start.
        from veizik_installer import updates

        site, store = self._site, Store(self._site.data)
        origin = store.origin()
        if origin is None or origin.root_sha256 != self._root_sha256:
            _LOG.debug("This machine now installs from another publisher.")
            return
        # Every account reads this folder of a system install, but must not be able to lock it.
        with locked(self.folder / "private" if site.system else self.folder):
            found, unrecorded = None, Withdrawals()
            # Root could write to the system install, but with a umask that shuts others out.
            if not site.read_only:
                try:
                    found = updates.check(store)
                except MachineError as error:
                    _LOG.debug("The check is made on a copy of the records. %s", error.message)
            if found is None:
                found = updates.check(_copy_records(store, origin, Store(self.folder / "store")))
                unrecorded = found.installed.withdrawals
            waiting = [
                Update(it.key, it.installed, it.offered) for it in found.models if it.offered
            ]
            if found.engine:
                waiting.insert(0, Update("", found.installed.pack.version, found.engine))
            withdrawn = ""
            if (client := clients.pending(site, found.installed)) and client.installed:
                withdrawn = client.installed if client.withdrawn else ""
                if client.offered:
                    waiting.insert(0, Update(CLIENT_KEY, client.installed, client.offered))
            self.record(Latest(int(time.time()), tuple(waiting), withdrawn, unrecorded))


def _copy_records(store: Store, origin: Origin, copy: Store) -> Store:
    """Copy what a check needs from a store that this account may not change.

    The copy keeps its own TUF metadata while that is the newer, so that it still detects a replay.
    """
    import shutil

    theirs, ours = store.publisher(origin.root_sha256), copy.publisher(origin.root_sha256)
    if _index_version(theirs) > _index_version(ours):
        shutil.rmtree(ours.trust, ignore_errors=True)
        for path in filter(lambda it: not it.is_symlink(), theirs.trust.rglob("*.json")):
            target = ours.trust / path.relative_to(theirs.trust)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(path.read_bytes())
    if record := theirs.read():
        ours.write(record)
    copy.set_origin(origin)
    return copy


def _index_version(publisher: PublisherFolder) -> int:
    """Return the version of the targets metadata that TUF last accepted, or 0 if there is none."""
    path = publisher.trust / "targets.json"
    with _passing_over():
        return JsonReader(str(path)).parse(path.read_bytes(), _TufMetadata).signed.version
    return 0


def _read(path: Path, kind: type[_Record], version: int = 1) -> _Record | None:
    with _passing_over():
        return RecordFormat(kind, version).read(path)
    return None


def _write(path: Path, record: Schema, version: int = 1) -> bool:
    with _passing_over():
        RecordFormat(type(record), version).write(path, record)
        return True
    return False


@contextmanager
def _passing_over() -> Iterator[None]:
    try:
        yield
    except (VeizikError, OSError) as error:
        _LOG.debug("The update check passes over a file: %s", error)
