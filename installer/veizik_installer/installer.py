"""The steps that the commands share: locking the store, fetching the index, changing packs."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from msgspec.structs import replace

from veizik_base import disk
from veizik_base.errors import (
    InputError,
    IntegrityError,
    MachineError,
    UnavailableError,
    UsageError,
)
from veizik_base.files import decode_text, sync
from veizik_base.report import Reporter
from veizik_installer import catalogues
from veizik_installer.archive import unpack
from veizik_installer.choose import Choice, label
from veizik_installer.download import TELL_PUBLISHER, MissingError, download, partial_path, read
from veizik_installer.index import MAX_INDEX_BYTES, SUMS_NAME, Index, IndexEntry, listed_digests
from veizik_installer.model_records import ModelRecords
from veizik_installer.sources import Source, open_source
from veizik_installer.store import (
    STABLE,
    AcceptedPack,
    Installed,
    InstallRecord,
    Origin,
    Store,
)
from veizik_installer.tidy import tidy
from veizik_installer.trust import fetch_index
from veizik_installer.verify import verify_pack
from veizik_manifests.manifest import PackId
from veizik_manifests.product import Product

_LOG = logging.getLogger(__name__)
LET_GO = "`veizik install --no-hold` lets it go."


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
        tidy(store, keep_downloads=True)
        try:
            yield
        except (UnavailableError, UsageError, KeyboardInterrupt, SystemExit):
            resumable = True
            raise
        finally:
            tidy(store, keep_downloads=resumable)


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


class Installer:
    """Changes one publisher's folder. The caller must lock the store."""

    def __init__(self, store: Store, origin: Origin, reporter: Reporter) -> None:
        self._store, self._origin, self._reporter = store, origin, reporter
        self._publisher = store.publisher(origin.root_sha256)
        self.record: InstallRecord | None = None
        with suppress(IntegrityError):
            self.record = self._publisher.read()
        self._saved = self.record
        self.current = self.record.current if self.record else None
        self._listed: set[AcceptedPack] | None = None

    def require_current(self) -> AcceptedPack:
        if self.current is None:
            raise self._store.nothing_installed()
        return self.current

    @contextmanager
    def connect(self) -> Iterator[tuple[Source, Index]]:
        """Open the source and fetch its index, leaving out any package that is not an engine.

        What it withdraws, revokes or moves is recorded at once, even if nothing gets installed.
        """
        with open_source(self._origin.source) as release:
            index = fetch_index(release, self._origin, self._publisher.trust)
            engines = tuple(entry for entry in index.packs if entry.pack.is_engine)
            index, old = replace(index, packs=engines), self.record
            self._listed = {entry.accepted for entry in index.packs}
            previous = old.previous if old and not self.is_delisted(old.previous) else None
            # One that an update has replaced stays on record, as a server may still be running it.
            known = filter(None, (self.current, old.delisted if old else None))
            self.record = InstallRecord(
                licence_service=index.licence_service,
                licence_key=index.licence_key,
                revoked_signing_keys=index.revoked_signing_keys,
                withdrawn=index.withdrawn,
                current=self.current,
                previous=previous,
                delisted=next(filter(self.is_delisted, known), None),
                channel=old.channel if old else STABLE,
                held=bool(old and old.held),
                models=catalogues.with_withdrawals(old.models if old else ModelRecords(), index),
                allow_import=index.allow_import,
                product=index.product or Product(),
            )
            if old:
                self.save()
            with self.record.product.adding_contact():
                yield release, index

    def save(self) -> None:
        assert self.record
        if self.record != self._saved:
            self._publisher.write(self.record)
            self._saved = self.record

    def follow(self, index: Index, channel: str | None, hold: bool | None) -> InstallRecord:
        """Set the channel and the hold, which are saved at the next switch. None keeps each."""
        assert self.record
        used = {name for it in index.packs for name in it.channels}
        used |= {name for it in index.models for name in it.channels}
        if channel not in (None, STABLE, *used):
            self._reporter.warn(
                f"The publisher has released nothing to the channel {channel}. "
                f"Its channels are: {', '.join(sorted({STABLE, *used}))}."
            )
        held = self.record.held if hold is None else hold
        self.record = replace(self.record, channel=channel or self.record.channel, held=held)
        return self.record

    def held_version(self) -> str:
        installed = self.describe(self.require_current())
        if installed.withdrawn:
            raise UnavailableError(
                f"Engine {installed.pack.version} is held, but no longer on offer.", LET_GO
            )
        return installed.pack.version

    def fetch_catalogues(self, release: Source, index: Index, engine: PackId) -> None:
        """Fetch the catalogue of the newest version of each model, for the next `save`."""
        assert self.record
        offered = catalogues.newest(index.in_channel(self.record.channel), engine.version)
        models = catalogues.fetch(
            self._publisher, release, self.record.models, offered, self._reporter
        )
        self.record = replace(self.record, models=models)

    def models_are_intact(self) -> bool:
        assert self.record
        return all(catalogues.is_intact(self._publisher, it) for it in self.record.models.kept)

    def is_delisted(self, accepted: AcceptedPack | None) -> bool:
        """Return True if the fetched index lacks the pack, as when a stolen key had signed it."""
        return self._listed is not None and accepted not in self._listed

    def describe(self, accepted: AcceptedPack) -> Installed:
        assert self.record
        return self._store.describe(self._origin, self.record, accepted)

    def is_intact(self, accepted: AcceptedPack) -> bool:
        try:
            verify_pack(self.describe(accepted))
        except IntegrityError as error:
            _LOG.debug("Engine %s has no usable copy here. %s", label(accepted.pack), error.message)
            return False
        return True

    def install(self, choice: Choice, release: Source, index: Index) -> InstallResult:
        self._reporter.note(choice.reason)
        for warning in choice.warnings:
            self._reporter.warn(warning)
        accepted = choice.entry.accepted
        self.fetch_catalogues(release, index, accepted.pack)
        if self.is_intact(accepted):
            return self.switch(accepted, changed=accepted != self.current)
        if not self.restore(accepted):
            self._fetch(choice.entry, release)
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
        assert self.record
        if accepted != self.current:
            previous = self.record.previous if self.is_delisted(self.current) else self.current
            previous = None if previous == accepted else previous
            self.record = replace(self.record, current=accepted, previous=previous)
        self.save()
        in_use = None
        with suppress(IntegrityError):
            in_use = self._store.origin()
        if in_use != self._origin:
            self._store.set_origin(self._origin)
        changed |= in_use is None or in_use.root_sha256 != self._origin.root_sha256
        return InstallResult(
            self.describe(accepted), changed, self.current.pack if self.current else None
        )

    def _fetch(self, entry: IndexEntry, release: Source) -> None:
        archive, name = self._publisher.archive(entry.sha256), entry.pack.file_name
        self._refuse_noexec()
        disk.remove(archive)
        needed = entry.size + entry.unpacked_size
        disk.require_space(self._store.folder, needed - disk.size_of(partial_path(archive)))
        _check_sums(entry, release)
        remote = release.file(name, entry.tag)
        download(remote, archive, entry.size, entry.sha256, self._reporter, f"Fetching {name}")
        self._unpack(entry.accepted)

    def _unpack(self, accepted: AcceptedPack) -> None:
        folder = self._publisher.pack_folder(accepted)
        folder.parent.mkdir(parents=True, exist_ok=True)
        fresh, aside = (folder.with_name(f".{os.urandom(6).hex()}") for _ in range(2))
        unpack(self._publisher.archive(accepted.sha256), accepted, fresh, self._reporter)
        with suppress(FileNotFoundError):
            folder.rename(aside)  # It is damaged, but an engine may be running from it.
        fresh.rename(folder)
        sync(folder.parent)

    def _refuse_noexec(self) -> None:
        if disk.forbids_programs(self._publisher.path):
            raise MachineError(
                f"{self._store.folder} is on a file system mounted noexec, so no engine can run "
                "from it.",
                "Set VEIZIK_HOME to a folder on another file system, then install again.",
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
    if not listed and entry.index_key != "packs":
        return  # A refresh by veizik's first release lists only the packs that it knows.
    if listed != {entry.sha256}:
        raise IntegrityError(
            f"{SUMS_NAME} and the signed index disagree about {name}.\n"
            f"  the index has  {entry.sha256}\n"
            f"  {SUMS_NAME} has {min(listed - {entry.sha256}, default='no line for it')}",
            TELL_PUBLISHER,
        )
