"""Keeps what a device has learnt from its publisher's index, and what it has still to find out.

A renewal leaves a request for a check, which stands until a check succeeds. Checks run in another
process (see `background`), so a start only reads the small files in `news/ROOT` beside the lease:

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

from msgspec.structs import replace

from veizik.device.places import ephemeral_state, licence_state
from veizik.site.home import Home
from veizik_base.errors import InputError, UnavailableError, VeizikError, explaining
from veizik_base.files import read_record, write_record
from veizik_base.report import SILENT, Reporter
from veizik_base.schema import Schema
from veizik_base.times import DAY
from veizik_installer.store import Installed, InstallRecord, Store
from veizik_licensing.device.records import retry_seconds
from veizik_licensing.lease import Lease
from veizik_manifests.catalogue import Model

_LOG = logging.getLogger(__name__)
_FORMAT = 1
# A publisher may have stopped updating its hint, so an unchanged one is believed for only so long.
_BELIEVE_HINT_SECONDS = 30 * DAY
_Record = TypeVar("_Record", bound=Schema)


class Due(Schema, frozen=True):
    nonce: str = ""  # of the lease that called for the check
    index_version: int = 0  # the least that will do
    tried_at: int = 0


class Update(Schema, frozen=True):
    model: str  # empty for the engine
    installed: str
    offered: str

    @property
    def label(self) -> str:
        return f"{self.model or 'engine'} {self.offered}"


class Withdrawals(Schema, frozen=True):
    engines: tuple[str, ...] = ()  # versions
    delisted: str = ""  # the digest of a pack's manifest
    models: tuple[str, ...] = ()  # each a key, a space and a version
    delisted_models: tuple[str, ...] = ()  # the digests of their catalogues

    @classmethod
    def of(cls, record: InstallRecord) -> Withdrawals:
        delisted = record.delisted.manifest_sha256 if record.delisted else ""
        return cls(record.withdrawn, delisted, record.models.withdrawn, record.models.delisted)


class Latest(Schema, frozen=True):
    index_version: int = 0
    checked_at: int = 0
    updates: tuple[Update, ...] = ()
    unrecorded: Withdrawals = Withdrawals()  # those that could not be written to the data folder


class _Mentioned(Schema, frozen=True):
    labels: tuple[str, ...] = ()


class News:
    """This device's news of one publisher. A file that can't be read or written is passed over."""

    def __init__(self, home: Home, root_sha256: str) -> None:
        self._home, self._root_sha256 = home, root_sha256
        self.folder = licence_state(home) / "news" / root_sha256

    @property
    def due(self) -> Due | None:
        return self._read("due", Due)

    @property
    def latest(self) -> Latest:
        return self._read("latest", Latest) or Latest()

    def expect(self, lease: Lease) -> None:
        """Ask for a check, unless a renewed lease shows that the index is as it was last seen."""
        hint, latest = lease.index, self.latest
        version = hint.version if hint and hint.root_sha256 == self._root_sha256 else 0
        recent = 0 <= time.time() - latest.checked_at < _BELIEVE_HINT_SECONDS
        if version and version == latest.index_version and recent:
            _LOG.debug("The index is still at version %d, so it is not fetched.", version)
        else:
            self._write("due", Due(lease.nonce, version))

    def claim_check(self, lease: Lease | None) -> bool:
        """Return whether a check is wanted and may be tried now, and if so record the attempt."""
        due, now = self.due, int(time.time())
        if due is None or lease is None or lease.offline:
            return False
        if 0 <= now - due.tried_at < retry_seconds(lease):
            return False
        return self._write("due", replace(due, tried_at=now))

    def record(self, latest: Latest, due: Due) -> None:
        """Store what a check found. `due` is the request as it stood when that check began."""
        if not self._write("latest", latest):
            return
        if latest.index_version < due.index_version:
            _LOG.debug("The source is behind version %d, so it is tried again.", due.index_version)
        elif (self.due or due).nonce == due.nonce:
            with _passing_over(), explaining(f"change {self.folder}"):
                (self.folder / "due.json").unlink(missing_ok=True)

    def mention_updates(
        self, installed: Installed, reporter: Reporter, *, pinned: bool = False
    ) -> None:
        """Report each update that still waits, once. None waits for a `pinned` engine."""
        if reporter is SILENT or not (updates := self.latest.updates):
            return
        engine = "" if installed.held or pinned else installed.pack.version
        here = {**installed.model_versions, "": engine}
        waiting = [it.label for it in updates if here.get(it.model) == it.installed]
        mentioned = (self._read("mentioned", _Mentioned) or _Mentioned()).labels
        new = [label for label in waiting if label not in mentioned]
        if new and self._write("mentioned", _Mentioned(tuple(waiting))):
            command = _update_command(self._home)
            reporter.note(f"An update is waiting: {', '.join(new)}. `{command}` installs it.")

    def _file(self, name: str) -> Path:
        own = name == "mentioned" and self._home.read_only
        folder = self._home.state / "news" / self._root_sha256 if own else self.folder
        return folder / f"{name}.json"

    def _read(self, name: str, kind: type[_Record]) -> _Record | None:
        with _passing_over():
            fields = read_record(self._file(name), _FORMAT, InputError, "")
            return kind.read(fields) if fields else None
        return None

    def _write(self, name: str, record: Schema) -> bool:
        with _passing_over():
            write_record(self._file(name), _FORMAT, record.to_json())
            return True
        return False


def withdrawn(home: Home, running: Installed, model: Model | None) -> UnavailableError | None:
    """Return why an engine, or a model on it, may no longer run. It uses no network.

    `running` may have been replaced as the installed engine since it was started.
    """
    known = [(News(home, running.root_sha256).latest.unrecorded, _ask_owner(home))]
    with _passing_over():
        if record := Store(home.data).publisher(running.root_sha256).read():
            hint = f"Run `{_update_command(home)}`, then start it again."
            known.insert(0, (Withdrawals.of(record), hint))
    accepted = running.models.slot(model.key).in_use if model and model.version else None
    for withdrawals, hint in known:
        version = running.pack.version
        if version in withdrawals.engines or running.manifest_sha256 == withdrawals.delisted:
            return UnavailableError(f"The publisher has withdrawn engine {version}.", hint)
        if model and (label := f"{model.key} {model.version}") in withdrawals.models:
            return UnavailableError(f"The publisher has withdrawn {label}.", hint)
        if accepted and accepted.sha256 in withdrawals.delisted_models:
            return UnavailableError(f"The publisher no longer lists {accepted.label}.", hint)
    return None


def _update_command(home: Home) -> str:
    return "sudo veizik update --system" if home.system else "veizik update"


def _ask_owner(home: Home) -> str:
    if ephemeral_state():
        return "Build the image again with a newer one."
    return f"Run `veizik update` as an account that may write to {home.data}, then start it again."


@contextmanager
def _passing_over() -> Iterator[None]:
    try:
        yield
    except VeizikError as error:
        _LOG.debug("Some news is passed over. %s", error.message)
