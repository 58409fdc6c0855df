"""Measures what the models take on disk, and frees what none of them needs."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from veizik.library.deletion import no_pull_of, pulled_names, unused_copies
from veizik.library.sharing import borrowed_by
from veizik.model.lookup import KnownModels
from veizik.model.model import Variant
from veizik.model.store import WeightsStore
from veizik.site import path_from_environment
from veizik_base import disk
from veizik_base.errors import IntegrityError, MachineError, explaining
from veizik_base.report import Reporter
from veizik_base.schema import Schema
from veizik_installer.partial import bytes_held, partial_path, record_path
from veizik_installer.store import Store
from veizik_installer.weights.cache import hub_cache
from veizik_installer.weights.deletion import delete_from_cache, repository_of


class Leftover(Schema, frozen=True):
    path: str
    what: str
    size: int


def disk_use(known: KnownModels) -> int:
    """Return the bytes of all weights and saved prompts. A file that models share counts once."""
    files = {*_files(known.store.site.saved_prompts)}
    for named in known.named:
        with suppress(IntegrityError, MachineError):  # The list of models reports these.
            here = known.store.here(known.get(named.key))
            files |= {path.resolve() for each in here for path in each.paths}
    return sum(map(disk.size_of, files))


def prune(known: KnownModels, reporter: Reporter, *, dry_run: bool) -> list[Leftover]:
    """Delete the leftovers. Raise IntegrityError if a damaged record hides what is needed."""
    store = known.store
    with ExitStack() as locks:
        if not dry_run:  # A file that another command is still making has no record yet.
            locks.enter_context(no_pull_of(store.site, pulled_names(store.site)))
            for folder in filter(Path.is_dir, (store.converted_folder, store.copies_folder)):
                locks.enter_context(disk.changing(folder, reporter))
        found = dict(_leftovers(known))
        listed = [Leftover(str(at), what, _size(at)) for at, what in found.items()]
        for path in () if dry_run else found:
            with explaining(f"delete {path}"):
                if not delete_from_cache(path):
                    path.unlink(missing_ok=True)
    return listed


def _size(path: Path) -> int:
    """Return a file's bytes on disk. A stopped download has holes."""
    return bytes_held(path.with_suffix("")) if path.suffix == ".partial" else disk.size_of(path)


def _leftovers(known: KnownModels) -> Iterator[tuple[Path, str]]:
    """Yield each file that veizik wrote and no model needs, with what it is."""
    store, listed = known.store, {each.key: each for each in known.catalogue.models}
    if damage := next(iter(known.catalogue.damaged.values()), None):
        raise damage
    # An import may hide the catalogue's model of its name, or be hidden by it. Both count.
    models = {}
    for key in sorted({*store.recorded(), *listed}):
        meanings = (store.imported(key), store.locate(listed[key]) if key in listed else None)
        own = [each for model in meanings if model for each in model.variants]
        models[key] = [*own, *borrowed_by(store, key)]
    needed = {path.resolve() for key in models for path in _needed(store, key, models[key])}
    deletable = {key: variants for key, variants in models.items() if not store.is_shared(key)}
    for path, what in _candidates(store, deletable):
        if path.is_file() and path.resolve() not in needed:
            yield path, what


def _needed(store: WeightsStore, key: str, variants: list[Variant]) -> Iterator[Path]:
    """Yield a model's files. All are kept of a model that no installed engine knows."""
    originals = {each.sha256 for each in variants}
    unknown = not originals or not Store(store.site.data).installed()
    pulled = [it for it in store.pulled(key) if unknown or it.sha256 in originals]
    converted = [it for it in store.converted(key) if unknown or it.original in originals]
    return (path for each in (*variants, *pulled, *converted) if each.path for path in each.paths)


def _candidates(
    store: WeightsStore, models: Mapping[str, list[Variant]]
) -> Iterator[tuple[Path, str]]:
    converted = store.converted_folder
    for key, variants in models.items():
        for made in store.all_converted(key):
            yield made.paths[0], "unused conversion"
        placed = (pair for it in (*store.pulled(key), *variants) if it.path for pair in it.placed)
        for path, file in placed:
            if (repository := repository_of(path)) and repository.parent == hub_cache():
                blob = repository / "blobs" / file.sha256
                for unfinished in (partial_path(blob), record_path(blob)):
                    yield unfinished, "stopped download"
                if path.is_file() and store.receipt(path, file.sha256).exists():
                    yield path, "replaced download"
    # Another home may have the only record of a file in a cache that VEIZIK_CACHE names.
    strays = () if path_from_environment("VEIZIK_CACHE") else converted.glob("*.gguf")
    for path in (*strays, *(it for each in converted.glob(".making-*") for it in _files(each))):
        yield path, "unused conversion"
    for path in store.packaged_folder.rglob("*.gguf.partial*"):
        yield path, "stopped download"
    for path in unused_copies(store):
        yield path, "unused copy"
    for path in _files(store.site.saved_prompts):
        yield path, "saved prompt"


def _files(folder: Path) -> list[Path]:
    return [it for it in folder.rglob("*") if it.is_file() and not it.is_symlink()]
