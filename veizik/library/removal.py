"""Removes a model's files, and warns if a running program has them loaded."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from veizik.library.choice import choose
from veizik.library.library import (
    cached_originals,
    find_entry,
    find_named,
    local_weights,
    originals_of,
)
from veizik.library.originals import PinnedWeights
from veizik.library.store import WeightsStore
from veizik.model.modes import Mode, mode_for
from veizik.site.system import left_to_administrator
from veizik_base.errors import IntegrityError, UsageError
from veizik_base.report import Reporter
from veizik_manifests.catalogue import Catalogue, Model


def remove_model(
    catalogue: Catalogue, store: WeightsStore, name: str, reporter: Reporter
) -> tuple[str, int | None]:
    """Remove a model's files. Return its key, and the bytes freed or None if nothing was here."""
    # The name is found without its record, since removing is also the cure for a damaged one.
    recorded = store.models()
    others = [Model(key, key) for key in recorded if all(key != m.key for m in catalogue.models)]
    model = find_named([*others, *catalogue.models], store, name)
    _require_own(store, model.key)
    here: Sequence[PinnedWeights] = ()
    with suppress(IntegrityError, UsageError):
        here = local_weights(find_entry(catalogue, store, model.key), store)
        _warn_if_in_use(model.key, here, reporter)
    freed = store.remove(model.key, cached_originals(model, store))
    _note_what_stays(here, reporter)
    return model.key, freed if freed or model.key in recorded else None


def remove_mode(
    catalogue: Catalogue, store: WeightsStore, name: str, mode: Mode, reporter: Reporter
) -> tuple[str, int | None]:
    """Remove only the file that a mode runs on, and return as `remove_model` does."""
    entry = find_entry(catalogue, store, name)
    key, mode = entry.model.key, mode_for(mode, entry.model.kind)
    _require_own(store, key, f" --mode {mode.name}")
    choice = choose(mode, originals_of(entry, store), store.derived(key))
    if choice is None or choice.derive or not choice.exact:
        return key, None
    file = choice.derived.file if choice.derived else choice.original
    _warn_if_in_use(key, [file], reporter)
    freed = store.remove_file(key, file)
    _note_what_stays([file], reporter)
    return key, freed


def _require_own(store: WeightsStore, key: str, options: str = "") -> None:
    if store.is_shared(key):
        raise left_to_administrator(f"remove {key}{options}")


def _note_what_stays(weights: Sequence[PinnedWeights], reporter: Reporter) -> None:
    for file in weights:
        if file.present:
            reporter.note(f"{file.path} stays, because it was imported or another model needs it.")


def _warn_if_in_use(key: str, weights: Sequence[PinnedWeights], reporter: Reporter) -> None:
    if users := users_of([path for each in weights for path, _ in each.files]):
        reporter.warn(
            f"{key} is in use by process {', '.join(users)}. That goes on working, and keeps the "
            "disk space, until it stops."
        )


def users_of(paths: Sequence[Path]) -> list[str]:
    """Return the ids of the processes that have loaded any of these files."""
    names = {os.fsencode(n) for p in paths for n in (p.resolve(), p.parent.resolve() / p.name)}
    return [each.name for each in Path("/proc").glob("[0-9]*") if _uses(each, names)]


def _uses(process: Path, names: set[bytes]) -> bool:
    try:
        # An engine that has copied the weights to a GPU may keep no file mapped.
        arguments = (process / "cmdline").read_bytes().split(b"\0")
        if b"--model" in arguments and not names.isdisjoint(arguments):
            return True
        mapped = (process / "maps").read_bytes()
    except OSError:  # It has ended, or is another account's.
        return False
    return any(b" %b\n" % name in mapped for name in names)
