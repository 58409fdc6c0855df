"""Finds out which updates wait, and changes the version of a model that is in use."""

from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from veizik_base.errors import MachineError, UnavailableError, UsageError
from veizik_base.report import SILENT, Reporter
from veizik_installer import catalogues
from veizik_installer.choose import choose, newest_client, replaces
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
    held: bool = False


@dataclass(frozen=True, kw_only=True)
class ClientUpdate:
    installed: str | None  # None in an install by pip
    offered: str | None  # None if it is withdrawn and nothing replaces it
    withdrawn: bool
    by_hand: str  # how to get the offered client, if `update` can't install it


@dataclass(frozen=True, kw_only=True)
class Updates:
    installed: Installed
    engine: str | None  # the version that `update` would install, were the engine not held
    held: bool
    engine_size: int  # of the download
    client_size: int
    client: ClientUpdate | None = None

    @property
    def models(self) -> tuple[ModelUpdate, ...]:
        return model_updates(self.installed)

    @property
    def waiting(self) -> bool:
        client = self.client and self.client.offered and not self.client.by_hand
        models = any(it.offered and not it.held for it in self.models)
        return bool(client or models or (self.engine and not self.held))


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
    offered = index.in_channel(installed.channel)
    with suppress(UnavailableError, MachineError):  # No engine is on offer, or none runs here.
        choice = choose(offered, prefer=current.backend)
        engine = (
            choice.entry
            if replaces(choice.entry.accepted.id, installed.accepted.id, installed.withdrawals)
            else None
        )
    client = newest_client(offered)
    return Updates(
        installed=installed,
        engine=engine.pack.version if engine else None,
        held=installed.held,
        engine_size=engine.size if engine else 0,
        client_size=client.size if client else 0,
    )


def model_updates(record: PublisherRecord) -> tuple[ModelUpdate, ...]:
    """Return the pulled models that are withdrawn, or that another version replaces."""
    return tuple(
        ModelUpdate(
            key=key,
            installed=slot.current.version,
            offered=slot.offered.version if slot.offered else None,
            withdrawn=withdrawn,
            held=bool(slot.held),
        )
        for key, slot in record.models.items()
        if slot.current and slot.current != slot.offered
        if (withdrawn := bool(record.withdrawals.reason(slot.current.id))) or slot.offered
    )


def choose_model(store: Store, key: str, version: str, reporter: Reporter) -> AcceptedModel:
    """Hold a version that the followed channel offers, fetch its catalogue, and return it."""
    with (
        open_installer(store, reporter, keep_downloads=True) as installer,
        installer.connect() as (release, index),
    ):
        record = installer.record
        record.require_model(key, version)
        offered = index.in_channel(record.channel).offered_models
        versions = {entry.version: entry.accepted for entry in offered if entry.key == key}
        if not (chosen := versions.get(version)):
            hint = f"It offers {', '.join(versions)}." if versions else "Leave out the version."
            raise UsageError(f"The publisher offers no version {version} of {key}.", hint)
        catalogues.obtain(store.publisher(record.root_sha256), release, chosen)
        installer.save(record.with_slot(key, replace(record.slot(key), held=chosen)))
        return chosen


def hold_model(store: Store, key: str, model: AcceptedModel | None, reporter: Reporter) -> None:
    """Keep `pull` and `update` to that version of a model, or with None let them go on."""
    with open_installer(store, reporter, keep_downloads=True) as installer:
        record = installer.record
        # Only a kept version has its catalogue here.
        held = model if model in record.slot(key).kept else None
        installer.save(record.with_slot(key, replace(record.slot(key), held=held)))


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
