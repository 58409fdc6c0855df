"""Removes a model or one mode's file, and says what is in use and what stays."""

from collections.abc import Sequence
from contextlib import suppress

from veizik.library.deletion import Remover
from veizik.model.choice import choose
from veizik.model.lookup import KnownModels, find_by_any_name
from veizik.model.model import Model, Variant
from veizik.model.modes import Mode, mode_for
from veizik.model.store import WeightsStore
from veizik.site.system import left_to_administrator
from veizik_base.errors import IntegrityError, UsageError
from veizik_base.platform.processes import users_of
from veizik_base.report import Reporter


def remove_model(known: KnownModels, name: str, reporter: Reporter) -> tuple[str, int | None]:
    """Remove a model's files. Return its key, and the bytes freed or None if nothing was here."""
    # The name is found without its record, since removing is also the cure for a damaged one.
    store, listed = known.store, known.catalogue.models
    recorded = store.recorded()
    others = [Model(key, key) for key in recorded if all(key != each.key for each in listed)]
    model = find_by_any_name([*others, *listed], store, name)
    _require_own(store, model.key)
    here: Sequence[Variant] = ()
    with suppress(IntegrityError, UsageError):
        here = store.here(known.find(model.key))
        _warn_if_in_use(model.key, here, reporter)
    remover = Remover(store, model.key)
    remover.remove(model.key, store.usual_places(model))
    _finish(known, model, here, reporter)
    return model.key, remover.freed if remover.freed or model.key in recorded else None


def remove_mode(
    known: KnownModels, name: str, mode: Mode, reporter: Reporter
) -> tuple[str, int | None]:
    """Remove only the file that a mode runs on, and return as `remove_model` does."""
    store, model = known.store, known.find(name)
    _require_own(store, model.key, f" --mode {mode.name}")
    choice = choose(mode_for(mode, model.kind), model.variants, store.converted(model.key))
    if choice is None or choice.convert_to or not choice.exact:
        return model.key, None
    _warn_if_in_use(model.key, [choice.variant], reporter)
    remover = Remover(store, model.key)
    remover.delete(choice.variant)
    _finish(known, model, [choice.variant], reporter)
    return model.key, remover.freed


def _require_own(store: WeightsStore, key: str, options: str = "") -> None:
    if store.is_shared(key):
        raise left_to_administrator(f"remove {key}{options}")


def _finish(
    known: KnownModels, model: Model, was_here: Sequence[Variant], reporter: Reporter
) -> None:
    for variant in was_here:
        if variant.present:
            reporter.note(
                f"{variant.path} stays, because it was imported or another model needs it."
            )
    if (listed := known.catalogue.named(model.key)) and listed.release:
        from veizik.library.packages import Packages

        Packages(known.store.site, reporter).forget_removed()


def _warn_if_in_use(key: str, variants: Sequence[Variant], reporter: Reporter) -> None:
    if users := users_of([path for each in variants for path in each.paths]):
        reporter.warn(
            f"{key} is in use by process {', '.join(users)}. That goes on working, and keeps the "
            "disk space, until it stops."
        )
