"""Keeps the records of imported, downloaded and converted weights, and says where their files are.

An account that uses the system install also reads that install's records, and never changes them.
"""

from __future__ import annotations

import hashlib
import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote

from msgspec import Meta, field
from msgspec.structs import replace

from veizik.model.gguf_header import Header, read_model_header
from veizik.model.kinds import CHAT, ENCODERS, kind_of
from veizik.model.model import CHECKPOINT, Converted, Local, Model, Release, Repository, Variant
from veizik.site import Site
from veizik_base.errors import InputError, IntegrityError, MachineError
from veizik_base.hints import Command, InstallCommand, run
from veizik_base.platform.layouts import HERE
from veizik_base.records import RecordFormat
from veizik_base.report import Reporter
from veizik_base.schema import Natural, Schema
from veizik_installer.weights.cache import Snapshot
from veizik_installer.weights.digest_cache import DigestCache
from veizik_manifests.catalogue import File
from veizik_manifests.digests import Digests
from veizik_manifests.model_package import Base

# Raise this whenever the same weights would convert to other bytes, so that they are made again.
CONVERTER_VERSION = 1


class _Pinned(Schema, frozen=True):
    pins: Annotated[tuple[File, ...], Meta(min_length=1)]
    type: str
    role: str
    mtp: bool


class _Placed(_Pinned, frozen=True):
    path: str

    @classmethod
    def of(cls, variant: Variant) -> _Placed:
        return cls(variant.files, variant.type, variant.role, variant.mtp, str(variant.path))

    def variant(self, snapshot: Snapshot | None = None) -> Variant:
        return Variant(self.pins, self.type, self.role, self.mtp, Path(self.path), snapshot)


class _Conversion(_Pinned, frozen=True):
    source: str  # the digest of the variant that it was made from
    converter: Natural
    file: str  # its name in the cache
    folder: str = ""  # where it was made; it is used only from the cache that is selected


class _Import(Schema, frozen=True, kw_only=True):
    architecture: str
    shape: dict[str, Any] = field(default_factory=dict)
    originals: Annotated[tuple[_Placed, ...], Meta(min_length=1)]
    origin: str = ""
    revision: str = ""  # the Hub's commit, if `pull` fetched it
    kind: str = ""
    base: Base | None = None
    settings: dict[str, Any] = field(default_factory=dict)


_IMPORT = RecordFormat(_Import, 3)
_PULLED = RecordFormat(_Placed, 2)
_CONVERSION = RecordFormat(_Conversion, 2)
_HEADER = RecordFormat(Header)
_RECEIPT = RecordFormat(Schema)
_Record = TypeVar("_Record", bound=Schema)


class WeightsStore:
    def __init__(self, site: Site) -> None:
        self.site, self.folder = site, site.state / "weights"
        self.converted_folder = site.converted
        # These are not in a cache, which others may share, since they may have been paid for.
        self.packaged_folder = self.folder / "packaged"
        self.copies_folder = self.folder / "copies"  # made by `import --copy`
        self.serves_others = site.system and not site.read_only
        self._system = WeightsStore(site.install) if site.read_only else None

    def recorded(self) -> list[str]:
        """Return the models that have a record or a vendor's files here."""
        folders = (
            *self.folder.glob("models/*/"),
            *(path.parent for path in self.packaged_folder.glob("*/*/")),
        )
        shared = self._system.recorded() if self._system else ()
        return sorted({*(unquote(each.name) for each in folders), *shared})

    def imports(self) -> list[str]:
        own = {unquote(each.parent.name) for each in self.folder.glob("models/*/import.json")}
        return sorted(own.union(self._system.imports() if self._system else ()))

    def records_folder(self, key: str) -> Path:
        return self.folder / "models" / HERE.file_name(key)

    def is_shared(self, key: str) -> bool:
        """Return whether the model is the system install's. The user's own import comes first."""
        system = self._system
        if system is None or (self.records_folder(key) / "import.json").exists():
            return False
        return system.records_folder(key).is_dir() or any(system.packaged_folder.glob(f"{key}/*/"))

    def command(self, verb: str, key: str, *before_key: str) -> Command:
        """Return a command on a model. It is the administrator's unless the model is the account's.

        An account's model may have a shared model's name, and `--system` would change that one.
        """
        own = self._system and self.records_folder(key).is_dir() and not self.is_shared(key)
        return (Command if own else InstallCommand)(shlex.join([verb, *before_key, key]))

    def pull_command(self, model: Model) -> Command:
        origin = (model.origin, "--as") if isinstance(model.source, Repository) else ()
        return self.command("pull", model.key, *origin)

    def digest_cache(self, reporter: Reporter, *, quick: bool = False) -> DigestCache:
        shared = self._system.folder / "digests" if self._system else None
        digests = _Downloads(self.folder / "digests", reporter, quick=quick, shared=shared)
        digests.store = self
        return digests

    def receipt(self, path: Path, sha256: str) -> Path:
        """Return the record that exists if this home downloaded that very copy of a Hub file.

        The time tells it from a copy that another program fetched later, and survives a move.
        """
        return self.folder / "fetched" / f"{sha256}-{int(path.stat().st_mtime)}.json"

    def cached_header(self, sha256: str) -> Header | None:
        """Return a header that the guard has saved, since reading the file's would slow a start."""
        for store in filter(None, (self._system, self)):
            with suppress(IntegrityError, MachineError):
                if header := _HEADER.read(store._header_path(sha256)):
                    return header
        return None

    def save_header(self, sha256: str, header: Header) -> None:
        with suppress(MachineError):
            _HEADER.write(self._header_path(sha256), header)

    def _header_path(self, sha256: str) -> Path:
        return self.folder / "headers" / f"{sha256}-2.json"  # The first form lacks the template.

    def locate(self, listed: Model) -> Model:
        """Give each variant of a catalogue's model the path where it is, or would be pulled to.

        A path that `pull` recorded comes first, so that a change of HF_HOME loses nothing.
        """
        pulled = {each.sha256: each.path for each in self.pulled(listed.key) if each.present}
        variants = (
            replace(each, path=pulled.get(each.sha256, each.path))
            for each in self.usual_places(listed)
        )
        return replace(listed, variants=tuple(variants))

    def usual_places(self, listed: Model) -> Iterator[Variant]:
        """Yield the variants of a catalogue's model, each where a pull would put it now."""
        for each in listed.variants:
            if each.snapshot:
                path = each.snapshot.find(each.files[0], any_revision=each.type != CHECKPOINT)
                yield each.with_first_file(path)
            elif isinstance(listed.source, Release):
                owner = listed.base.key if listed.base and each in listed.borrowed else listed.key
                folder = self._holder(listed.key).packaged_folder / owner
                yield replace(each, path=folder / each.sha256 / each.files[0].name)

    def here(self, model: Model) -> list[Variant]:
        """Return the model's weights that are on this machine, without checking them."""
        originals = {each.sha256 for each in model.variants}
        converted = [each for each in self.converted(model.key) if each.original in originals]
        return [*converted, *(each for each in model.variants if each.present)]

    def imported(self, key: str) -> Model | None:
        for record in self._records(key, "import", _IMPORT):
            source, snapshot = Local(record.origin), None
            if record.revision:
                snapshot = Snapshot(record.origin.partition(":")[0], record.revision)
            variants = tuple(each.variant(snapshot) for each in record.originals)
            return Model(
                key=key,
                name=key,
                kind=record.kind or _kind_from_header(record.architecture, variants[0]),
                architecture=record.architecture,
                shape=record.shape,
                settings=record.settings,
                source=Repository(record.origin, revision=record.revision) if snapshot else source,
                variants=variants,
            ).over(record.base)
        return None

    def readable_imports(self) -> Iterator[Model]:
        for key in self.imports():
            with suppress(IntegrityError):
                if imported := self.imported(key):
                    yield imported

    def save_import(self, model: Model) -> None:
        record = _Import(
            architecture=model.architecture,
            shape=dict(model.shape),
            originals=tuple(map(_Placed.of, model.variants)),
            origin=model.origin,
            revision=model.source.revision if isinstance(model.source, Repository) else "",
            kind=model.kind,
            base=model.base,
            settings=dict(model.settings),
        )
        _IMPORT.write(self.records_folder(model.key) / "import.json", record)
        converted = self.records_folder(model.key).glob(self.converted_adapter("", "*").name)
        for earlier in {*converted} - {each.path for each in model.variants}:
            earlier.unlink()

    def converted_adapter(self, key: str, sha256: str) -> Path:
        """Return the place of an import's adapter that was made from a PEFT folder."""
        return self.records_folder(key) / f"adapter-{sha256}.gguf"

    def forget_import(self, key: str) -> None:
        (self.records_folder(key) / "import.json").unlink(missing_ok=True)

    def pulled(self, key: str) -> list[Variant]:
        return [record.variant() for record in self._records(key, "pulled-*", _PULLED)]

    def save_pulled(self, key: str, variant: Variant) -> None:
        path = self.records_folder(key) / f"pulled-{variant.sha256[:16]}.json"
        _PULLED.write(path, _Placed.of(variant))

    def packaged_files(self, key: str, sha256: str = "*") -> list[Path]:
        """Return the files of every version, including those that are not whole yet."""
        return sorted((self.packaged_folder / key).glob(f"{sha256}/*"))

    def converted(self, key: str) -> list[Converted]:
        """Return the model's converted files. Another converter's file counts as absent."""
        return [each for each in self.all_converted(key) if each.converter == CONVERTER_VERSION]

    def all_converted(self, key: str) -> list[Converted]:
        folder = self._holder(key).converted_folder
        found = (
            Converted(
                *(it.pins, it.type, it.role, it.mtp, folder / Path(it.file).name),
                original=it.source,
                converter=it.converter,
            )
            for it in self._records(key, "derived-*", _CONVERSION)
        )
        return [each for each in found if each.present]

    def converted_elsewhere(self, key: str) -> list[Path]:
        """Return where the model's files were made, if in a cache that is not selected now."""
        records, folder = self._records(key, "derived-*", _CONVERSION), self.converted_folder
        made = (Path(it.folder, Path(it.file).name) for it in records if it.folder)
        return [path for path in made if os.path.realpath(path.parent) != os.path.realpath(folder)]

    def save_converted(self, key: str, made: Converted) -> None:
        digest = hashlib.sha256(f"{made.original} {made.role} {made.type}".encode()).hexdigest()
        pinned = (made.files, made.type, made.role, made.mtp)
        place = (made.files[0].name, str(made.paths[0].parent.absolute()))
        record = _Conversion(*pinned, made.original, made.converter, *place)
        _CONVERSION.write(self.records_folder(key) / f"derived-{digest[:16]}.json", record)

    def _holder(self, key: str) -> WeightsStore:
        return self._system if self._system and self.is_shared(key) else self

    def _records(self, key: str, pattern: str, kind: RecordFormat[_Record]) -> Iterator[_Record]:
        hint = run(self.command("remove", key), ", then pull or import the model again.")
        for path in sorted(self._holder(key).records_folder(key).glob(f"{pattern}.json")):
            if record := kind.read(path, hint):
                yield record


class _Downloads(DigestCache):
    """Also keeps a receipt for each download into the Hub's cache, so `remove` may delete it."""

    store: WeightsStore

    def record(self, path: Path, found: Digests) -> None:
        if not path.is_relative_to(self.store.packaged_folder):
            # Archives keep whole seconds. No later copy can have a second that is already past.
            with suppress(OSError):
                os.utime(path, (second := int(path.stat().st_mtime) - 1, second))
            _RECEIPT.write(self.store.receipt(path, found.sha256), Schema())
        super().record(path, found)


def _kind_from_header(architecture: str, model: Variant) -> str:
    """Return the kind of an import whose record has none. Only an encoder can't be for chat."""
    if architecture in ENCODERS:
        with suppress(InputError):
            return kind_of(read_model_header(model.paths[0]))
    return CHAT
