"""The steps that the commands share: locking the store, fetching the index, changing packs."""

from __future__ import annotations

import errno
import filecmp
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from veizik_base import disk
from veizik_base.errors import (
    InputError,
    IntegrityError,
    MachineError,
    UnavailableError,
    UsageError,
    VeizikError,
)
from veizik_base.files import decode_text
from veizik_base.hints import Hint, InstallCommand
from veizik_base.platform.files import forbids_programs, move, sync
from veizik_base.platform.links import link_atomically, refresh_command
from veizik_base.report import Reporter
from veizik_installer import catalogues
from veizik_installer.archive import unpack
from veizik_installer.choose import Choice, label, newest_client
from veizik_installer.download import MissingError, download, read
from veizik_installer.index import MAX_INDEX_BYTES, SUMS_NAME, Index, IndexEntry, listed_digests
from veizik_installer.machine import version_key
from veizik_installer.partial import bytes_held
from veizik_installer.remote import TELL_PUBLISHER
from veizik_installer.slots import CLIENT_KEY, VersionId
from veizik_installer.sources import Source, open_source
from veizik_installer.store import (
    STABLE,
    AcceptedPack,
    Installed,
    Origin,
    PublisherFolder,
    PublisherRecord,
    Store,
)
from veizik_installer.trust import fetch_index
from veizik_installer.verify import verify_pack
from veizik_manifests.manifest import PackId

_LOG = logging.getLogger(__name__)
LET_GO = Hint(InstallCommand("install --no-hold"), " lets it go.")


@dataclass(frozen=True)
class InstallResult:
    installed: Installed
    changed: bool  # false when the same pack was already there and intact
    before: PackId | None


@contextmanager
def changing(store: Store, reporter: Reporter, *, keep_downloads: bool = False) -> Iterator[None]:
    """Lock the store and tidy it before and after, keeping any download that can be resumed."""
    with disk.changing(store.folder, reporter):
        resumable = keep_downloads
        _tidy(store, keep_downloads=True)
        try:
            yield
        except (UnavailableError, UsageError, KeyboardInterrupt, SystemExit):
            resumable = True
            raise
        finally:
            _tidy(store, keep_downloads=resumable)


def _tidy(store: Store, *, keep_downloads: bool) -> None:
    """Remove the files that no record names, skipping any that can't be removed."""
    unused = list(store.folder.glob(".*.partial"))
    for publisher in store.publishers():
        with suppress(VeizikError, OSError):
            unused += _unused_paths(publisher, keep_downloads)
    for path in unused:
        with suppress(OSError):
            disk.remove_unless_in_use(path)


def _unused_paths(publisher: PublisherFolder, keep_downloads: bool) -> list[Path]:
    named = {publisher.linked_client()}
    if record := publisher.read():
        named |= {publisher.catalogue(model) for model in record.kept_models}
        for pack in (*record.engine.kept, *record.client.kept):
            named |= {publisher.pack_folder(pack), publisher.archive(pack.sha256)}
    found = [
        *publisher.path.glob(".*.partial"),
        *publisher.trust.glob("tmp*"),
        *disk.entries(publisher.packs),
        *disk.entries(publisher.clients),
        *disk.entries(publisher.models),
        *([] if keep_downloads else disk.entries(publisher.archives)),
    ]
    return [path for path in found if path not in named]


@contextmanager
def open_installer(
    store: Store, reporter: Reporter, *, keep_downloads: bool = False
) -> Iterator[Installer]:
    def origin() -> Origin:
        if found := store.origin():
            return found
        raise store.nothing_installed()

    origin()  # With nothing installed, create nothing.
    with changing(store, reporter, keep_downloads=keep_downloads):
        yield Installer(store, origin(), reporter)


def finish_rollback(store: Store, root_sha256: str, key: str, reporter: Reporter) -> None:
    """Record that the user knows of a rollback, so that the next rollback swaps again.

    It tidies nothing, because this must be the command's last write.
    """
    with disk.changing(store.folder, reporter):
        if record := store.publisher(root_sha256).read():
            slot = replace(record.any_slot(key), unreported=False)
            store.publisher(root_sha256).write(record.with_slot(key, slot))


class Installer:
    """Changes one publisher's folder. The caller must lock the store."""

    def __init__(self, store: Store, origin: Origin, reporter: Reporter) -> None:
        self._store, self._origin, self._reporter = store, origin, reporter
        self._publisher = store.publisher(origin.root_sha256)
        self.saved: PublisherRecord | None = None  # None if the record is absent or damaged
        with suppress(IntegrityError):
            self.saved = self._publisher.read()
        self._record = self.saved

    @property
    def record(self) -> PublisherRecord:
        """The record with its unsaved changes. If there is none, only `connect` makes one."""
        if record := self._record or self._publisher.read():  # A damaged record raises.
            return record
        raise self._store.nothing_installed()

    def installed(self) -> Installed:
        if current := self.record.engine.current:
            return self._describe(current)
        raise self._store.nothing_installed()

    @contextmanager
    def connect(self) -> Iterator[tuple[Source, Index]]:
        """Open the source and fetch its index, leaving out any package that is not an engine.

        What it withdraws, revokes or moves is recorded at once, even if nothing gets installed.
        """
        with open_source(self._origin.source) as release:
            index = fetch_index(release, self._origin, self._publisher.trust)
            index = replace(index, packs=tuple(it for it in index.packs if it.pack.is_engine))
            self._record = _with_index(self._record, index, self._origin)
            # A record that was lost learns from the link which client is installed.
            listed = (entry.accepted for entry in index.clients)
            self._record = self._publisher.following_link(self._record, listed)
            if self.saved:
                self.save()
            try:
                yield release, index
            except VeizikError as error:
                # Until a first install succeeds, no stored record holds this publisher's address.
                error.hint = self.record.product.with_support(error.hint)
                raise

    def save(self, record: PublisherRecord | None = None) -> None:
        self._record = record or self.record
        if self._record != self.saved:
            self._publisher.write(self._record)
            self.saved = self._record

    def follow(self, index: Index, channel: str | None, hold: bool | None) -> None:
        """Set the channel and the hold, which are saved at the next switch. None keeps each."""
        used = {name for it in (*index.packs, *index.clients) for name in it.channels}
        used |= {name for it in index.models for name in it.channels}
        if channel not in (None, STABLE, *used):
            self._reporter.warn(
                f"The publisher has released nothing to the channel {channel}. "
                f"Its channels are: {', '.join(sorted({STABLE, *used}))}."
            )
        held = self.record.held if hold is None else hold
        self._record = replace(self.record, channel=channel or self.record.channel, held=held)

    def held_version(self) -> str:
        if (installed := self.installed()).withdrawn:
            raise UnavailableError(
                f"Engine {installed.pack.version} is held, but no longer on offer.", LET_GO
            )
        return installed.pack.version

    def fetch_catalogues(self, release: Source, index: Index, engine: PackId) -> None:
        """Fetch the catalogue of the newest version of each model, for the next `save`."""
        offered = catalogues.newest(index.in_channel(self.record.channel), engine.version)
        self._record = catalogues.fetch(
            self._publisher, release, self.record, offered, self._reporter
        )

    def models_are_intact(self) -> bool:
        return all(catalogues.is_intact(self._publisher, it) for it in self.record.kept_models)

    def is_intact(self, accepted: AcceptedPack) -> bool:
        try:
            verify_pack(self._describe(accepted))
        except IntegrityError as error:
            _LOG.debug("Pack %s has no usable copy here. %s", label(accepted.pack), error.message)
            return False
        return True

    def install(self, choice: Choice, release: Source, index: Index) -> InstallResult:
        self._reporter.note(choice.reason)
        for warning in choice.warnings:
            self._reporter.warn(warning)
        accepted = choice.entry.accepted
        self.fetch_catalogues(release, index, accepted.pack)
        if self.is_intact(accepted):
            return self.switch(accepted, changed=accepted != self.record.engine.current)
        if not self.restore(accepted):
            self.fetch(choice.entry, release)
        return self.switch(accepted, changed=True)

    def restore(self, accepted: AcceptedPack) -> bool:
        """Unpack the kept archive. Return False if it is missing or damaged."""
        archive = self._publisher.archive(accepted.sha256)
        if not disk.has_digest(archive, accepted.sha256):
            return False
        _LOG.debug("Unpacking the kept archive %s, with no download.", archive)
        self._refuse_noexec()
        self._unpack(accepted)
        return True

    def switch(self, accepted: AcceptedPack, *, changed: bool) -> InstallResult:
        before = self.record.engine
        engine = before.switched_to(accepted, self.record.withdrawals)
        self.save(replace(self.record, engine=engine))
        changed |= self.remember_origin()
        return InstallResult(
            self._describe(accepted), changed, before.current.pack if before.current else None
        )

    def remember_origin(self) -> bool:
        """Make this source the store's, and return whether that changes the publisher."""
        in_use = None
        with suppress(IntegrityError):
            in_use = self._store.origin()
        if in_use != self._origin:
            self._store.set_origin(self._origin)
        return in_use is None or in_use.root_sha256 != self._origin.root_sha256

    def link_client(self, accepted: AcceptedPack) -> None:
        """Switch the client in one step. The saved record must already name `accepted`."""
        folder = self._publisher.pack_folder(accepted)
        link_atomically(self._publisher.client_link, folder.relative_to(self._publisher.path))
        self.refresh_commands()

    def refresh_commands(self) -> None:
        for command in self.saved.commands if self.saved else ():
            refresh_command(Path(command), self._publisher.client_link)

    def roll_back(self, target: VersionId) -> None:
        """Switch to `target`, unless a rollback that was stopped has done so already.

        The caller reports the result, and then calls `finish_rollback`.
        """
        record = self.record
        slot = record.any_slot(target.key)
        if slot.rollback_target is None or slot.rollback_target.id != target:
            raise UnavailableError(f"{target.label} is no longer kept.", "Try again.")
        if slot.unreported:
            self._reporter.note(
                f"The last rollback was stopped after it had switched to {target.label}, so "
                "nothing is swapped now."
            )
            return
        if slot.current and version_key(target.version) > version_key(slot.current.id.version):
            self._reporter.note(f"This goes forward, from {slot.current.id.label}.")
        swapped = slot.switched_to(slot.previous, record.withdrawals)
        if target.key == CLIENT_KEY:
            self.link_client(slot.rollback_target)
        self.save(record.with_slot(target.key, replace(swapped, unreported=True)))

    def _describe(self, accepted: AcceptedPack) -> Installed:
        return self._store.describe(self._origin, self.record, accepted)

    def fetch(self, entry: IndexEntry, release: Source) -> None:
        archive, name = self._publisher.archive(entry.sha256), entry.pack.file_name
        self._refuse_noexec()
        disk.remove(archive)
        needed = entry.size + entry.unpacked_size
        disk.require_space(self._store.folder, needed - bytes_held(archive))
        _check_sums(entry, release)
        remote = release.file(name, entry.tag)
        download(remote, archive, entry.size, entry.sha256, self._reporter, f"Fetching {name}")
        self._unpack(entry.accepted)

    def _unpack(self, accepted: AcceptedPack) -> None:
        folder = self._publisher.pack_folder(accepted)
        folder.parent.mkdir(parents=True, exist_ok=True)
        fresh, aside = (folder.with_name(f".{os.urandom(6).hex()}") for _ in range(2))
        unpack(self._publisher.archive(accepted.sha256), accepted, fresh, self._reporter)
        if folder == self._publisher.linked_client():
            _overwrite(folder, fresh)
            return
        try:
            with suppress(FileNotFoundError):
                folder.rename(aside)  # It is damaged, but an engine may be running from it.
        except PermissionError:  # Windows renames no folder whose files are open.
            _overwrite(folder, fresh)
            return
        except OSError as cause:
            if cause.errno != errno.EXDEV:
                raise
            disk.remove(folder)  # A folder in a lower layer of an image can't be renamed.
        move(fresh, folder)
        sync(folder.parent)

    def _refuse_noexec(self) -> None:
        if forbids_programs(self._publisher.path):
            raise MachineError(
                f"{self._store.folder} is on a file system mounted noexec, so no engine can run "
                "from it.",
                "Set VEIZIK_HOME to a folder on another file system, then install again.",
            )


def _overwrite(path: Path, fresh: Path) -> None:
    """Make `path` equal to `fresh` one file at a time, so that no sound file is ever missing."""
    if fresh.is_dir() and path.is_dir() and not path.is_symlink():
        path.chmod(fresh.stat().st_mode)
        for name in {it.name for it in (*fresh.iterdir(), *path.iterdir())}:
            _overwrite(path / name, fresh / name)
        sync(path)
        return
    if path.is_dir() or not fresh.is_file():
        disk.remove(path)
    if fresh.exists() and not _is_same(path, fresh):  # Windows can't replace a file in use.
        fresh.replace(path)


def _is_same(path: Path, fresh: Path) -> bool:
    with suppress(OSError):
        return path.lstat().st_mode == fresh.stat().st_mode and filecmp.cmp(path, fresh, False)
    return False


def _with_index(record: PublisherRecord | None, index: Index, origin: Origin) -> PublisherRecord:
    """Return the record with the index's licence service, product and withdrawals."""
    service, key = index.licence_service, index.licence_key
    record = record or PublisherRecord(licence_service=service, licence_key=key)
    clients = (VersionId(CLIENT_KEY, version).withdrawn_as for version in index.withdrawn_clients)
    withdrawals = record.withdrawals.after_index(
        (*index.withdrawn, *index.withdrawn_models, *clients),
        listed=(*index.packs, *index.models, *index.clients),
        kept=(*record.engine.kept, *record.kept_models, *record.client.kept),
    )
    newest = newest_client(index.in_channel(record.channel))
    client = replace(record.client, offered=newest.accepted if newest else None)
    return replace(
        record,
        root_sha256=origin.root_sha256,
        licence_service=service,
        licence_key=key,
        revoked_signing_keys=index.revoked_signing_keys,
        product=index.product,
        allow_import=index.allow_import,
        stock_models=index.stock_models,
        withdrawals=withdrawals,
        client=client.without_withdrawn(withdrawals),
        engine=record.engine.without_withdrawn(withdrawals),
        models={key: slot.without_withdrawn(withdrawals) for key, slot in record.models.items()},
    )


def _check_sums(entry: IndexEntry, release: Source) -> None:
    """Raise IntegrityError unless SHA256SUMS, which people check by hand, agrees with the index."""
    name = entry.pack.file_name
    try:
        data = read(release.file(SUMS_NAME, entry.tag), MAX_INDEX_BYTES)
        listed = listed_digests(decode_text(data, f"file {SUMS_NAME}", MAX_INDEX_BYTES), name)
    except (MissingError, InputError) as cause:
        raise IntegrityError(
            f"The release has no usable {SUMS_NAME}: {cause.message}", TELL_PUBLISHER
        ) from cause
    if listed != {entry.sha256}:
        raise IntegrityError(
            f"{SUMS_NAME} and the signed index disagree about {name}.\n"
            f"  the index has  {entry.sha256}\n"
            f"  {SUMS_NAME} has {min(listed - {entry.sha256}, default='no line for it')}",
            TELL_PUBLISHER,
        )
