"""Finds out which updates wait, and changes the version of a model that is in use."""

from contextlib import suppress
from dataclasses import dataclass

from veizik_base.errors import MachineError, UnavailableError
from veizik_base.report import SILENT, Reporter
from veizik_installer.choose import choose, replaces
from veizik_installer.installer import open_installer
from veizik_installer.model_records import AcceptedModel
from veizik_installer.slots import Slot
from veizik_installer.store import Installed, PublisherRecord, Store


@dataclass(frozen=True, kw_only=True)
class ModelUpdate:
    key: str
    installed: str
    offered: str | None  # None if it is withdrawn and nothing replaces it
    withdrawn: bool


@dataclass(frozen=True, kw_only=True)
class Updates:
    installed: Installed
    engine: str | None  # the version that `update` would install, were the engine not held
    held: bool

    @property
    def models(self) -> tuple[ModelUpdate, ...]:
        return model_updates(self.installed)

    @property
    def waiting(self) -> bool:
        return bool(self.engine and not self.held) or any(it.offered for it in self.models)


def check(store: Store, reporter: Reporter = SILENT) -> Updates:
    """Fetch the index and the models' catalogues, record withdrawals, and return what is new.

    It downloads no pack and no weights, and changes no version that is in use.
    """
    with open_installer(store, reporter, keep_downloads=True) as installer:
        current = installer.installed().pack
        with installer.connect() as (release, index):
            installer.fetch_catalogues(release, index, current)
            installer.save()
        installed, engine = installer.installed(), None
    with suppress(UnavailableError, MachineError):  # No engine is on offer, or none runs here.
        choice = choose(index.in_channel(installed.channel), prefer=current.backend)
        engine = choice.entry.pack.version if replaces(choice, installed) else None
    return Updates(installed=installed, engine=engine, held=installed.held)


def model_updates(record: PublisherRecord) -> tuple[ModelUpdate, ...]:
    """Return the pulled models that are withdrawn, or that another version replaces."""
    return tuple(
        ModelUpdate(
            key=key,
            installed=slot.current.version,
            offered=slot.offered.version if slot.offered else None,
            withdrawn=withdrawn,
        )
        for key, slot in record.models.items()
        if slot.current and slot.current != slot.offered
        if (withdrawn := bool(record.withdrawals.reason(slot.current.id))) or slot.offered
    )


def use_model(store: Store, model: AcceptedModel, reporter: Reporter = SILENT) -> None:
    """Switch to a version whose weights are whole, keeping the one in use for a rollback."""
    with open_installer(store, reporter, keep_downloads=True) as installer:
        record = installer.record
        if (slot := record.slot(model.key)).current == model:
            return
        if model not in slot.kept or record.withdrawals.reason(model.id):
            raise UnavailableError(f"{model.label} is no longer on offer.", "Try again.")
        installer.save(record.with_slot(model.key, slot.switched_to(model, record.withdrawals)))


def forget_model(store: Store, key: str, reporter: Reporter = SILENT) -> None:
    """Record that a model has no weights here, so that `update` leaves it alone."""
    with open_installer(store, reporter, keep_downloads=True) as installer:
        record = installer.record
        installer.save(record.with_slot(key, Slot(record.slot(key).offered)))
