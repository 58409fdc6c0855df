"""Finds out which updates wait, and changes the version of a model that is in use."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from veizik_base.errors import MachineError, UnavailableError
from veizik_base.report import SILENT, Reporter
from veizik_installer.choose import choose, replaces
from veizik_installer.installer import open_installer
from veizik_installer.model_records import AcceptedModel, ModelRecords, ModelSlot
from veizik_installer.store import Store
from veizik_manifests.manifest import PackId


@dataclass(frozen=True, kw_only=True)
class ModelUpdate:
    key: str
    installed: str
    offered: str | None  # None if it is withdrawn and nothing replaces it
    withdrawn: bool


@dataclass(frozen=True, kw_only=True)
class Updates:
    engine: PackId | None  # what `update` would install, were the engine not held
    engine_withdrawn: bool
    held: bool
    models: tuple[ModelUpdate, ...]  # of the models that have been pulled

    @property
    def waiting(self) -> bool:
        return bool(self.engine and not self.held) or any(it.offered for it in self.models)


def check(store: Store, reporter: Reporter = SILENT) -> Updates:
    """Fetch the index and the models' catalogues, record withdrawals, and return what is new.

    It downloads no pack and no weights, and changes no version that is in use.
    """
    with open_installer(store, reporter, keep_downloads=True) as installer:
        store.installed()  # This raises if the record is damaged, which only `repair` mends.
        current = installer.require_current()
        with installer.connect() as (release, index):
            installer.fetch_catalogues(release, index, current.pack)
            installer.save()
        installed, engine = installer.describe(current), None
    with suppress(UnavailableError, MachineError):  # No engine is on offer, or none runs here.
        choice = choose(index.in_channel(installed.channel), prefer=current.pack.backend)
        engine = choice.entry.pack if replaces(choice, installed) else None
    return Updates(
        engine=engine,
        engine_withdrawn=installed.withdrawn,
        held=installed.held,
        models=model_updates(installed.models),
    )


def model_updates(records: ModelRecords) -> tuple[ModelUpdate, ...]:
    return tuple(
        ModelUpdate(
            key=slot.key,
            installed=slot.current.version,
            offered=slot.offered.version if slot.offered else None,
            withdrawn=withdrawn,
        )
        for slot in records.slots
        if slot.current and slot.current != slot.offered
        if (withdrawn := not records.is_usable(slot.current)) or slot.offered
    )


def use_model(store: Store, model: AcceptedModel, reporter: Reporter = SILENT) -> None:
    """Switch to a version whose weights are whole, keeping the one in use for a rollback."""

    def switch(records: ModelRecords) -> ModelRecords:
        slot = records.slot(model.key)
        if slot.current == model:
            return records
        if model not in slot.kept or not records.is_usable(model):
            raise UnavailableError(f"{model.label} is no longer on offer.", "Try again.")
        previous = (
            slot.current if slot.current and records.is_usable(slot.current) else slot.previous
        )
        previous = None if previous == model else previous
        return records.with_slot(replace(slot, current=model, previous=previous))

    _change(store, switch, reporter)


def forget_model(store: Store, key: str, reporter: Reporter = SILENT) -> None:
    """Record that a model has no weights here, so that `update` leaves it alone."""
    _change(store, lambda it: it.with_slot(ModelSlot(key, it.slot(key).offered)), reporter)


def _change(
    store: Store, change: Callable[[ModelRecords], ModelRecords], reporter: Reporter
) -> None:
    with open_installer(store, reporter, keep_downloads=True) as installer:
        store.installed()
        if installer.record:
            installer.record = replace(installer.record, models=change(installer.record.models))
            installer.save()
