"""Writes a bundle's folder, or brings it up to date.

A file appears only once it is whole, and the signed metadata is written after all that it names.
So after a kill the folder still serves what it served before, and the next run resumes.
"""

import errno
import hashlib
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from veizik.guard.engine import check_engine
from veizik.model.catalogue import find_model, packaged_model, read_catalogue
from veizik.model.model import Model
from veizik.model.modes import Mode, find_mode
from veizik.model.store import WeightsStore
from veizik.site import Site
from veizik.tools.bundle.contents import Contents, Item, choose_clients, choose_engines
from veizik_base import disk
from veizik_base.errors import InputError, MachineError, UsageError
from veizik_base.files import write_atomically
from veizik_base.platform.files import sync
from veizik_base.platform.layouts import HERE
from veizik_base.records import RecordFormat
from veizik_base.report import SILENT, Reporter, format_size
from veizik_base.schema import Digest, Schema
from veizik_installer import catalogues
from veizik_installer.addresses import is_folder
from veizik_installer.archive import unpack
from veizik_installer.download import download
from veizik_installer.index import SUMS_NAME, Index, IndexEntry, write_sums
from veizik_installer.install_script import install_scripts, write_scripts
from veizik_installer.metadata_copy import MetadataCopy, copy_metadata, write_metadata
from veizik_installer.partial import bytes_held
from veizik_installer.sources import open_source
from veizik_installer.store import STABLE, Origin, Store
from veizik_installer.trust import FIRST_ROOT
from veizik_installer.verify import verify_model
from veizik_installer.weights.digest_cache import DigestCache
from veizik_installer.weights.hub_client import HubClient
from veizik_manifests.catalogue import CATALOGUE_NAME, File

_RECORD = "bundle.json"
_ANOTHER_FOLDER = "Give --output a new or empty folder."


class BundledModel(Schema, frozen=True):
    key: str
    mode: str = ""  # empty for what `pull` fetches with no --mode


class Record(Schema, frozen=True, kw_only=True):
    """The contents of bundle.json: what was asked for, so that a later run can refresh it."""

    root_sha256: Digest
    models: tuple[BundledModel, ...] = ()
    backends: tuple[str, ...] = ()  # empty for all of them
    mirror: str = ""  # the address at which the folder is served, for its install script
    files: tuple[str, ...] = ()  # the only ones that a later run may delete


_FORMAT = RecordFormat(Record, error=InputError, hint=_ANOTHER_FOLDER)


@dataclass(frozen=True, kw_only=True)
class Request:
    """What to add or change. Whatever is empty or None stays as the folder has it."""

    models: Sequence[str] = ()
    mode: Mode | None = None
    backends: Sequence[str] = ()
    version: str | None = None
    mirror: str | None = None


@dataclass(frozen=True, kw_only=True)
class Bundle:
    record: Record
    channel: str
    licence_service: str
    engines: list[IndexEntry]
    clients: list[IndexEntry]
    script_sha256: str | None  # None if no client for this platform is stable
    version: str | None  # set if `install` must be told it
    expires_at: int
    size: int
    added_bytes: int  # of packs, catalogues and weights


def write_bundle(site: Site, path: Path, request: Request, reporter: Reporter) -> Bundle:
    """Copy from the installed engine's source, following its channel, any hold and the policy."""
    store, weights = Store(site.data), WeightsStore(site)
    installed = store.installed() or store.require()  # A withdrawal must reach the folder too.
    origin = Origin(installed.source, installed.root_sha256)
    version = request.version or (installed.pack.version if installed.held else None)
    policy = site.policy
    policy.require_source(installed)
    version = policy.choose("version", version)
    _read_record(path, origin)  # Refuse a wrong folder before making anything in it.
    with (
        open_source(origin.source) as source,
        closing(HubClient(reporter)) as hub,
        disk.changing(path, reporter),
    ):
        folder = _Folder(path, _read_record(path, origin), weights.digest_cache(reporter), reporter)
        metadata = copy_metadata(source, origin, store.publisher(origin.root_sha256).trust)
        index = metadata.index.in_channel(installed.channel)
        contents = Contents(site=site, installed=installed, source=source, hub=hub, weights=weights)
        backends = tuple(request.backends or folder.record.backends)
        if folder.record.files and not index.offered:
            reporter.warn(f"Every engine is withdrawn, and {path} now says so.")
            folder.add_metadata(metadata)
        engines = choose_engines(index, version, backends)
        clients = choose_clients(index)
        mirror = folder.record.mirror if request.mirror is None else request.mirror
        stable = any(STABLE in entry.channels for entry in clients)
        # The source's script is not signed, so it is written anew from the verified index.
        scripts = install_scripts(index, origin.root_sha256, mirror) if stable else {}
        script = scripts.get(HERE.install_script)

        known = _known_models(folder, contents, index, engines)
        models = _choose_models(known, folder.record, request, reporter)
        own = catalogues.newest(index, engines[0].pack.version)
        items = [contents.pack(entry) for entry in (*engines, *clients)]
        for model in models:
            policy.require_model(model.key, known[model.key].names)
            mode = find_mode(model.mode) if model.mode else None
            items += contents.weights_of(known[model.key], own.get(model.key), mode)
        folder.add(items)
        folder.save(models=models, backends=backends, mirror=mirror)

        folder.claim([SUMS_NAME])
        write_atomically(path / SUMS_NAME, write_sums([*engines, *clients]))
        folder.add_metadata(metadata)
        if script:
            folder.claim([HERE.install_script])
            write_scripts(path, {HERE.install_script: script}, reporter)
        folder.delete_unneeded()
    return Bundle(
        record=folder.record,
        channel=installed.channel,
        licence_service=index.licence_service,
        engines=engines,
        clients=clients,
        script_sha256=hashlib.sha256(script).hexdigest() if script else None,
        version=version,
        expires_at=metadata.expires_at,
        size=sum(disk.size_of(path / name) for name in folder.record.files),
        added_bytes=folder.added_bytes,
    )


def _read_record(path: Path, origin: Origin) -> Record:
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is not a folder.", _ANOTHER_FOLDER)
    if is_folder(origin.source) and path.resolve() == Path(origin.source).resolve():
        raise UsageError(f"{path} is the source that this machine installs from.", _ANOTHER_FOLDER)
    record = _FORMAT.read(path / _RECORD)
    if record is None:
        for name in (FIRST_ROOT, SUMS_NAME):
            if (path / name).exists():
                raise UsageError(f"{path} has a {name} that is not a bundle's.", _ANOTHER_FOLDER)
        return Record(root_sha256=origin.root_sha256)
    if record.root_sha256 != origin.root_sha256:
        raise UsageError(f"{path} is a bundle from another publisher.", _ANOTHER_FOLDER)
    return record


class _Folder:
    def __init__(
        self, path: Path, record: Record, digests: DigestCache, reporter: Reporter
    ) -> None:
        self.path, self.record, self.added_bytes = path, record, 0
        self._digests, self._reporter = digests, reporter
        self._needed: set[str] = set()

    def save(self, **changes: object) -> None:
        self.record = replace(self.record, **changes)
        _FORMAT.write(self.path / _RECORD, self.record)

    def claim(self, names: Iterable[str]) -> None:
        """Record files before they are made, so that a kill leaves none that is never deleted."""
        self._needed.update(names)
        self.save(files=tuple(sorted({*self.record.files, *self._needed})))

    def add(self, items: Sequence[Item]) -> None:
        """Fetch the items that are missing or damaged, if they all fit."""
        new = {item.name: item for item in items if item.name not in self._needed}.values()
        absent = [item for item in new if not self._is_sound(self.path / item.name, item.pin)]
        for item in absent:
            (self.path / item.name).unlink(missing_ok=True)
        begun = sum(bytes_held(self.path / item.name) for item in absent)
        disk.require_space(self.path, sum(item.pin.size for item in absent) - begun)
        remotes = [item.local_copy(self._is_sound) or item.remote() for item in absent]
        self.claim(item.name for item in new)
        for item, remote in zip(absent, remotes, strict=True):
            path, pin = self.path / item.name, item.pin
            try:
                download(remote, path, pin.size, pin.sha256, self._reporter, f"Adding {pin.name}")
            except OSError as cause:
                if cause.errno != errno.EFBIG:
                    raise
                raise MachineError(
                    f"{self.path} can't hold a file of {format_size(pin.size)}.",
                    "FAT32 stops at 4 GB. Use a drive with exFAT or ext4.",
                ) from cause
            sync(path)
            self.added_bytes += pin.size

    def add_metadata(self, metadata: MetadataCopy) -> None:
        self.claim(metadata.files)
        write_metadata(metadata.files, self.path)

    def delete_unneeded(self) -> None:
        for path in disk.entries(self.path):
            name = path.name.removesuffix(".partial.json").removesuffix(".partial")
            if name in self.record.files and path.name not in self._needed:
                path.unlink()
        self.save(files=tuple(sorted(self._needed)))

    def _is_sound(self, path: Path, pin: File) -> bool:
        return path.is_file() and self._digests.matches(path, pin)


def _known_models(
    folder: _Folder, contents: Contents, index: Index, engines: list[IndexEntry]
) -> dict[str, Model]:
    """Add the catalogues to the folder, and return the models of the newest engine."""
    offered = [catalogues.newest(index, entry.pack.version).values() for entry in engines]
    folder.add([contents.catalogue(model) for models in offered for model in models])
    own = [packaged_model(verify_model(folder.path / it.file_name, it)) for it in offered[0]]
    if not index.stock_models:
        return {model.key: model for model in own}
    newest = [entry for entry in engines if entry.pack.version == engines[0].pack.version]
    if any(entry.manifest_sha256 == contents.installed.manifest_sha256 for entry in newest):
        base = read_catalogue(check_engine(contents.site).installed.path / CATALOGUE_NAME)
    else:
        smallest = min(newest, key=lambda entry: entry.size)
        folder.add([contents.pack(smallest)])
        with tempfile.TemporaryDirectory() as scratch:
            unpacked = Path(scratch, "pack")
            unpack(folder.path / smallest.pack.file_name, smallest.accepted, unpacked, SILENT)
            base = read_catalogue(unpacked / CATALOGUE_NAME)
    return {model.key: model for model in (*base.models, *own)}


def _choose_models(
    known: dict[str, Model], record: Record, request: Request, reporter: Reporter
) -> tuple[BundledModel, ...]:
    mode = request.mode.name if request.mode else ""
    try:
        added = [BundledModel(find_model(known.values(), it).key, mode) for it in request.models]
    except UsageError as unknown:
        hint = f"{unknown.hint} A bundle takes catalogue models only, and no imported ones."
        raise UsageError(unknown.message, hint) from None
    for key in sorted({model.key for model in record.models} - set(known)):
        reporter.warn(f"{key} is no longer on offer, so it is taken out of the bundle.")
    return tuple(dict.fromkeys(it for it in (*record.models, *added) if it.key in known))
