"""Keeps this user's records of imported, downloaded and derived weights.

An account that uses the system install also reads that install's records, and never changes them.
"""

import hashlib
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from veizik.library import convert
from veizik.library.originals import CHECKPOINT, PinnedWeights, catalogue_originals
from veizik.model.gguf_header import Header, read_model_header
from veizik.model.kinds import CHAT, ENCODERS, kind_of
from veizik.site.home import Home
from veizik_base.errors import InputError, IntegrityError, MachineError
from veizik_base.fields import Fields
from veizik_base.files import read_record, write_record
from veizik_base.report import Reporter
from veizik_installer.weights.cache import delete_from_cache, delete_unfinished
from veizik_installer.weights.digest_cache import DigestCache
from veizik_manifests.catalogue import Model

_LOG = logging.getLogger(__name__)
_FORMAT = 1
# A record of a split model. Release 0.1.0 must refuse it, as it would check the first part alone.
_SPLIT_FORMAT = 2


@dataclass(frozen=True)
class Import:
    name: str
    architecture: str
    shape: dict[str, Any]
    originals: tuple[PinnedWeights, ...]
    origin: str = ""  # its name on the Hub, or in the program that it was taken from
    revision: str = ""  # the Hub's commit, if `pull` fetched it
    kind: str = CHAT


@dataclass(frozen=True)
class Derived:
    """A file that was converted or quantised here, from an original that had just been checked."""

    source: str  # the original's id
    converter: int  # the converter's version, so that a later one can tell what to make again
    file: PinnedWeights

    def outdated(self, source: PinnedWeights) -> bool:
        """Return whether an older converter made this file from the checkpoint `source`."""
        return source.type == CHECKPOINT and self.converter < convert.VERSION


class WeightsStore:
    def __init__(self, home: Home) -> None:
        self._folder = home.state / "weights"
        self.derived_folder = home.cache / "weights"
        # These are not in a cache, which others may share, since they may have been paid for.
        self.packaged_folder = self._folder / "packaged"
        self.serves_others = home.system and not home.read_only
        self._system = WeightsStore(home.install) if home.read_only else None

    def is_shared(self, key: str) -> bool:
        """Return whether the model is the system install's. The user's own import comes first."""
        return (
            self._system is not None
            and key in self._system.models()
            and not (self.records_folder(key) / "import.json").exists()
        )

    def _holder(self, key: str) -> "WeightsStore":
        return self._system if self._system and self.is_shared(key) else self

    def digest_cache(self, reporter: Reporter, *, quick: bool = False) -> DigestCache:
        shared = self._system._folder / "digests" if self._system else None
        return DigestCache(self._folder / "digests", reporter, quick=quick, shared=shared)

    def header(self, checked: PinnedWeights) -> Header:
        """Return a checked file's header, which is cached because reading it would slow a start."""
        path, cached = checked.files[0][0], Path("headers", f"{checked.id}.json")
        for store in filter(None, (self._system, self)):
            with suppress(IntegrityError, MachineError):
                if record := read_record(store._folder / cached, _FORMAT, IntegrityError, ""):
                    return Header.from_json(record)
        _LOG.debug("The header of %s is not cached, so it is read from the file.", path)
        header = read_model_header(path)
        with suppress(MachineError):
            write_record(self._folder / cached, _FORMAT, header.to_json())
        return header

    def models(self) -> list[str]:
        folders = (
            *self._folder.glob("models/*/"),
            *(path.parent for path in self.packaged_folder.glob("*/*/")),
        )
        shared = self._system.models() if self._system else ()
        return sorted({*(each.name for each in folders), *shared})

    def imports(self) -> list[str]:
        own = {each.parent.name for each in self._folder.glob("models/*/import.json")}
        return sorted(own.union(self._system.imports() if self._system else ()))

    def records_folder(self, key: str) -> Path:
        return self._folder / "models" / key

    def imported(self, key: str) -> Import | None:
        for record in self._records(key, "import"):
            originals = tuple(
                PinnedWeights.read(entry, Path(entry.text("path")))
                for entry in record.children("originals")
            )
            if not originals:
                record.fail("it lists no weights")
            architecture, shape = record.text("architecture"), record.child("shape").raw
            origin, revision = record.text("origin", ""), record.text("revision", "")
            kind = record.text("kind", "") or _unrecorded_kind(architecture, originals[0])
            return Import(key, architecture, shape, originals, origin, revision, kind)
        return None

    def readable_imports(self) -> Iterator[Import]:
        for key in self.imports():
            with suppress(IntegrityError):
                if imported := self.imported(key):
                    yield imported

    def save_import(self, entry: Import) -> None:
        originals = [{**each.to_json(), "path": str(each.path)} for each in entry.originals]
        values = {"architecture": entry.architecture, "shape": entry.shape, "originals": originals}
        values |= {"origin": entry.origin, "revision": entry.revision, "kind": entry.kind}
        self._save(entry.name, "import", values, split=any(o.split for o in entry.originals))

    def forget_import(self, key: str) -> None:
        (self.records_folder(key) / "import.json").unlink(missing_ok=True)

    def pulled(self, key: str) -> list[PinnedWeights]:
        return [PinnedWeights.read(r, Path(r.text("path"))) for r in self._records(key, "pulled-*")]

    def save_pulled(self, key: str, original: PinnedWeights) -> None:
        values = {**original.to_json(), "path": str(original.path)}
        self._save(key, f"pulled-{original.id[:16]}", values, split=original.split)

    def packaged(self, model: Model) -> list[PinnedWeights]:
        """Return the weights of a publisher's own model, each where it is or would be."""
        folder = self._holder(model.key).packaged_folder / model.key
        return [
            replace(each, path=folder / each.id / each.pins[0].name)
            for each in catalogue_originals(model)
        ]

    def packaged_files(self, key: str, weights_id: str = "*") -> list[Path]:
        """Return the files of every version, including those that are not whole yet."""
        return sorted((self.packaged_folder / key).glob(f"{weights_id}/*"))

    def delete_packaged(self, key: str, weights_id: str) -> None:
        self._delete_packaged(self.packaged_files(key, weights_id), self._kept_files())

    def _delete_packaged(self, paths: Sequence[Path], kept: set[Path]) -> int:
        freed = 0
        for path in (each for each in paths if each.is_file() and each.resolve() not in kept):
            freed += path.stat().st_size
            path.unlink()
            with suppress(OSError):  # It has other parts still.
                path.parent.rmdir()
        return freed

    def derived(self, key: str) -> list[Derived]:
        """Return the model's derived files that are still in the cache."""
        found, folder = [], self._holder(key).derived_folder
        for record in self._records(key, "derived-*"):
            file = PinnedWeights.read(record, folder / Path(record.text("file")).name)
            if file.present:
                found.append(Derived(record.text("source"), record.integer("converter"), file))
        return found

    def save_derived(self, key: str, derived: Derived) -> None:
        file = derived.file
        digest = hashlib.sha256(f"{derived.source} {file.role} {file.type}".encode()).hexdigest()
        values = {
            "source": derived.source,
            "converter": derived.converter,
            "file": file.pins[0].name,
        }
        self._save(key, f"derived-{digest[:16]}", values | file.to_json())

    def delete_derived(self, derived: Derived) -> None:
        """Delete a derived file, unless the user has imported it."""
        path = derived.file.files[0][0]
        if path.resolve() not in self._kept_files():
            path.unlink(missing_ok=True)

    def remove(self, key: str, cached: Sequence[PinnedWeights] = ()) -> int:
        """Delete downloads and derived files, and return the bytes freed. Imported files stay."""
        return self._remove(key, cached, self._kept_files(removing=key))

    def remove_file(self, key: str, file: PinnedWeights) -> int:
        """Delete one download or derived file of a model, and keep the model's records."""
        return self._delete(file, self._kept_files(removing=key))

    def remove_every_model(self) -> int:
        kept = self._kept_files()  # Read first, since each removal forgets an import.
        return sum(self._remove(key, (), kept) for key in self.models())

    def _remove(self, key: str, cached: Sequence[PinnedWeights], kept: set[Path]) -> int:
        files = list(cached)
        with suppress(IntegrityError):  # Removing is the cure for a damaged record.
            files += [derived.file for derived in self.derived(key)]
        with suppress(IntegrityError):
            files += self.pulled(key)
        freed = sum(self._delete(file, kept) for file in files)
        freed += self._delete_packaged(self.packaged_files(key), kept)
        if self.records_folder(key).is_dir():
            shutil.rmtree(self.records_folder(key))
        return freed

    def _delete(self, file: PinnedWeights, kept: set[Path]) -> int:
        freed = 0
        for path, pin in file.files:
            if path.resolve() in kept:
                _LOG.debug("%s stays, because it was imported or another model needs it.", path)
            elif file.packaged:
                freed += self._delete_packaged([path], kept)
            elif path.parent == self.derived_folder:
                path.unlink()
                freed += pin.size
            else:
                freed += delete_from_cache(path) + delete_unfinished(path, pin.sha256)
        return freed

    def _kept_files(self, removing: str | None = None) -> set[Path]:
        """Return every imported file, and the downloads of the models other than `removing`."""
        kept = [o for each in self.readable_imports() if not each.revision for o in each.originals]
        for key in self.models() if removing else ():
            with suppress(IntegrityError):
                kept += self.pulled(key) if key != removing else ()
        return {path.resolve() for each in kept for path, _ in each.files}

    def _records(self, key: str, pattern: str) -> Iterator[Fields]:
        hint = f"Run `veizik remove {key}`, then pull or import the model again."
        for path in sorted(self._holder(key).records_folder(key).glob(f"{pattern}.json")):
            if record := read_record(path, _SPLIT_FORMAT, IntegrityError, hint):
                yield record

    def _save(self, key: str, name: str, values: dict[str, Any], *, split: bool = False) -> None:
        version = _SPLIT_FORMAT if split else _FORMAT
        write_record(self.records_folder(key) / f"{name}.json", version, values)


def _unrecorded_kind(architecture: str, model: PinnedWeights) -> str:
    """Return the kind of an import by release 0.1.0. Only an encoder's header is worth reading."""
    if architecture in ENCODERS:
        with suppress(InputError):
            return kind_of(read_model_header(model.files[0][0]))
    return CHAT


def remove_all(home: Home) -> int:
    store = WeightsStore(home)
    freed = store.remove_every_model()
    imported = any(store.packaged_folder.glob("*/*/*"))  # Only an imported file is left there.
    for path in (home.state / "weights").glob("*/"):
        if not (imported and path == store.packaged_folder):
            shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        (home.state / "weights").rmdir()
    return freed
