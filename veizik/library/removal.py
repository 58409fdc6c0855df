"""Removes a model or one mode's file, and says what is in use and what stays."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from veizik.library.deletion import Removal, Remover, no_pull_of
from veizik.model.choice import choose
from veizik.model.lookup import KnownModels, find_by_any_name
from veizik.model.model import Model, Repository, Variant
from veizik.model.modes import Mode, mode_for
from veizik.site.system import left_to_administrator
from veizik_base.errors import IntegrityError, UsageError
from veizik_base.platform.layouts import HERE
from veizik_base.report import Reporter


def remove_model(known: KnownModels, name: str, reporter: Reporter) -> tuple[str, Removal | None]:
    """Remove a model's files. Return its key, and the outcome or None if nothing was here."""
    # The name is found without its record, since removing is also the cure for a damaged one.
    store, listed = known.store, known.catalogue.models
    recorded = store.recorded()
    others = [Model(key, key) for key in recorded if all(key != each.key for each in listed)]
    model = find_by_any_name([*others, *listed], store, name)
    with _removing(known, model.key, "", reporter) as remover:
        here: Sequence[Variant] = ()
        with suppress(IntegrityError, UsageError):
            here = store.here(known.get(model.key))
        remover.remove(model.key, [*here, *store.usual_places(model)])
    removal = remover.removal
    return model.key, removal if removal != Removal() or model.key in recorded else None


def remove_mode(
    known: KnownModels, name: str, mode: Mode, reporter: Reporter
) -> tuple[str, Removal | None]:
    """Remove only the file that a mode runs on, and return as `remove_model` does."""
    store, model = known.store, known.find(name)
    with _removing(known, model.key, f" --mode {mode.name}", reporter) as remover:
        choice = choose(mode_for(mode, model.kind), model.variants, store.converted(model.key))
        if choice is None or choice.convert_to or not choice.exact:
            return model.key, None
        remover.check_in_use(model.key, choice.variant.paths)
        remover.delete(choice.variant)
    return model.key, remover.removal


@contextmanager
def _removing(known: KnownModels, key: str, options: str, reporter: Reporter) -> Iterator[Remover]:
    store, names = known.store, [key]
    if store.is_shared(key):
        raise left_to_administrator(f"remove {key}{options}")
    with suppress(IntegrityError):
        if (imported := store.imported(key)) and isinstance(imported.source, Repository):
            names.append(imported.origin.partition(":")[0])
    with no_pull_of(store.site, names):
        yield (remover := Remover(store, key, reporter))
        shutil.rmtree(store.site.saved_prompts / HERE.file_name(key), ignore_errors=True)
        remover.removal.explain(reporter)
        if (listed := known.catalogue.named(key)) and listed.release:
            from veizik.library.packages import Packages

            Packages(store.site, reporter).forget_removed(key, remover.removal.left)
