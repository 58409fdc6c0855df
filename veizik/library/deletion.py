"""Deletes the weights that veizik downloaded or made, and no others."""

import os
import shlex
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from veizik.library.sharing import needed_by
from veizik.model.model import Local, Variant
from veizik.model.store import WeightsStore
from veizik.site import Site
from veizik_base import disk
from veizik_base.errors import IntegrityError, MachineError
from veizik_base.platform.accounts import make_folder
from veizik_base.platform.layouts import HERE
from veizik_base.platform.locks import mark_in_use
from veizik_base.platform.processes import CAN_DELETE_IN_USE, users_of
from veizik_base.report import SILENT, Reporter, format_size
from veizik_installer.weights.cache import hub_cache
from veizik_installer.weights.deletion import (
    delete_from_cache,
    delete_unfinished,
    names_of,
    repository_of,
)
from veizik_manifests.catalogue import File

_NEEDED, _NOT_FETCHED, _OTHER_CACHE = "needed", "not_fetched", "other_cache"
_BECAUSE = {
    _NOT_FETCHED: "veizik has no record of downloading it",
    _OTHER_CACHE: "that is not the cache in use now",
}


@dataclass
class Removal:
    """What was deleted, and what was left."""

    freed: int = 0
    places: set[Path] = field(default_factory=set)
    left: dict[Path, tuple[str, int]] = field(default_factory=dict)  # the reason and the size

    def to_json(self) -> dict[str, object]:
        left = [{"path": str(at), "reason": why, "size": n} for at, (why, n) in self.left.items()]
        places = sorted(map(str, self.places))
        return {"freed_bytes": self.freed, "deleted_from": places, "left": left}

    def explain(self, reporter: Reporter) -> None:
        for place in sorted(self.places):
            reporter.note(f"Deleted from {place}")
        groups: dict[tuple[Path, str], list[Path]] = {}
        for path, (reason, _) in self.left.items():
            if reason == _NEEDED:
                reporter.note(f"{path} stays, because it was imported or another model needs it.")
            else:
                groups.setdefault((repository_of(path) or path.parent, reason), []).append(path)
        for (repository, reason), paths in groups.items():
            size = format_size(sum(self.left[path][1] for path in paths))
            names = sorted({str(name) for path in paths for name in names_of(path)})
            reporter.note(
                f"{size} stays in {repository}, because {_BECAUSE[reason]}. If no other program "
                f"needs it, free the space with: rm {shlex.join(names)}"
            )


class Remover:
    """Deletes files, and keeps account in `removal`. An imported file always stays.

    With `removing`, the files that other models need stay too.
    """

    def __init__(
        self, store: WeightsStore, removing: str | None = None, reporter: Reporter = SILENT
    ) -> None:
        self._store, self._reporter, self.removal = store, reporter, Removal()
        self._removing = removing
        imports = [each for each in store.readable_imports() if isinstance(each.source, Local)]
        kept = [it for each in imports for it in each.variants if it not in each.borrowed]
        for key in store.recorded() if removing else ():
            kept += needed_by(store, key) if key != removing else ()
        self._kept = {path.resolve() for each in kept for path in each.paths}

    def remove(self, key: str, others: Iterable[Variant] = ()) -> None:
        """Delete a model's files and its records. `others` may be where no record says."""
        store, variants = self._store, list(others)
        with suppress(IntegrityError):  # Removing is the cure for a damaged record.
            variants += store.all_converted(key)
            for path in store.converted_elsewhere(key):
                self._leave(path, _OTHER_CACHE)
        with suppress(IntegrityError):
            variants += store.pulled(key)
        packaged = store.packaged_files(key)
        self.check_in_use(key, [*packaged, *(path for it in variants for path in it.paths)])
        for variant in variants:
            self.delete(variant)
        self.delete_packaged(packaged)
        shutil.rmtree(store.site.saved_prompts / HERE.file_name(key), ignore_errors=True)
        if store.records_folder(key).is_dir():
            shutil.rmtree(store.records_folder(key))
        self.delete_unused_copies()

    def delete_unused_copies(self) -> None:
        if not (folder := self._store.copies_folder).is_dir():
            return
        # A damaged record may be the one that needs a copy.
        with disk.changing(folder, self._reporter), suppress(IntegrityError):
            for path in unused_copies(self._store):
                self._count(folder, disk.size_of(path))
                self.removal.left.pop(path, None)
                path.unlink()
                with suppress(OSError):  # It has other parts still.
                    path.parent.rmdir()

    def check_in_use(self, key: str, paths: list[Path]) -> None:
        if users := users_of(paths):
            if not CAN_DELETE_IN_USE:
                raise MachineError(
                    f"{key} is in use, so it was not removed.",
                    "Run `veizik stop`, close any chat that uses it, and try again.",
                )
            self._reporter.warn(
                f"{key} is in use by process {', '.join(users)}. That goes on working, and keeps "
                "the disk space, until it stops."
            )

    def delete(self, variant: Variant) -> None:
        for path, file in variant.placed:
            if path == self._store.converted_adapter(self._removing or "", file.sha256):
                self._count(path.parent, disk.size_of(path))
                path.unlink(missing_ok=True)
            elif path.resolve() in self._kept:
                self._leave(path, _NEEDED)
            elif path.is_relative_to(self._store.packaged_folder):
                self.delete_packaged([path])
            elif path.parent == self._store.converted_folder:
                self._count(path.parent, disk.size_of(path))
                path.unlink(missing_ok=True)
            elif repository := repository_of(path):
                self._delete_download(repository, path, file)

    def delete_packaged(self, paths: Iterable[Path]) -> None:
        for path in filter(Path.is_file, paths):
            if path.resolve() in self._kept:
                self._leave(path, _NEEDED)
                continue
            self._count(path.parents[1], path.stat().st_size)
            path.unlink()
            with suppress(OSError):  # It has other parts still.
                path.parent.rmdir()

    def _delete_download(self, repository: Path, path: Path, file: File) -> None:
        if repository.parent.resolve() != hub_cache().resolve():
            self._leave(path, _OTHER_CACHE)
            return
        self._count(repository, delete_unfinished(path, file.sha256))
        if not os.path.isfile(path):  # noqa: PTH113 (the cache may be closed to this account)
            return
        receipt = self._store.receipt(path, file.sha256)
        if receipt.exists() or self._store.serves_others:  # A system install shares no cache.
            self._count(repository, delete_from_cache(path))
            receipt.unlink(missing_ok=True)
        else:
            self._leave(path, _NOT_FETCHED)

    def _count(self, place: Path, size: int) -> None:
        if size:
            self.removal.freed += size
            self.removal.places.add(place)

    def _leave(self, path: Path, reason: str) -> None:
        with suppress(OSError):
            self.removal.left[path] = (reason, path.stat().st_size)


def unused_copies(store: WeightsStore) -> list[Path]:
    """Return the files that `import --copy` made and no import has any longer."""
    imports = filter(None, map(store.imported, store.imports()))
    used = {path.resolve() for model in imports for each in model.variants for path in each.paths}
    return [
        it for it in store.copies_folder.glob("*/**/*") if it.is_file() and it.resolve() not in used
    ]


def remove_all(site: Site, reporter: Reporter = SILENT) -> Removal:
    """Remove every model."""
    store = WeightsStore(site)
    remover = Remover(store, reporter=reporter)
    for key in store.recorded():
        remover.remove(key)
    shutil.rmtree(site.saved_prompts, ignore_errors=True)
    imported = any(store.packaged_folder.glob("*/*/*"))  # Only an imported file is left there.
    for path in store.folder.glob("*/"):
        if not (imported and path == store.packaged_folder):
            shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        store.folder.rmdir()
    return remover.removal


@contextmanager
def pulling(site: Site, name: str) -> Iterator[None]:
    """Mark a model or a Hub repository as being pulled, so that it is not removed meanwhile."""
    with ExitStack() as marks:
        with suppress(OSError):  # A pull that only checks files must work on a read-only disk.
            marks.callback(os.close, _mark(site, name, shared=True))
        yield


@contextmanager
def no_pull_of(site: Site, names: Iterable[str]) -> Iterator[None]:
    """Make pulls of these names wait for the block. Raise MachineError if any is running."""
    with ExitStack() as marks:
        for name in {name.casefold() for name in names}:
            try:
                marks.callback(os.close, _mark(site, name, shared=False))
            except BlockingIOError as cause:
                raise MachineError(
                    f"Another command is pulling or removing {name}, so nothing was removed.",
                    "Wait for it or stop it, then try again.",
                ) from cause
            except OSError:  # A full disk must not stop a removal.
                continue
        yield


def pulled_names(site: Site) -> list[str]:
    """Return every name that has ever been marked."""
    return [unquote(folder.name) for folder in site.state.glob("pulls/*/")]


def _mark(site: Site, name: str, *, shared: bool) -> int:
    folder = site.state / "pulls" / quote(name.casefold(), safe="")
    make_folder(folder, 0o700)  # No account may hold the mark of a system install.
    return mark_in_use(folder, shared=shared)
