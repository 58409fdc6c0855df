"""Keeps a machine's copies of the models' signed catalogues in step with the index."""

import hashlib
from collections.abc import Mapping

from msgspec.structs import replace

from veizik_base import disk
from veizik_base.errors import IntegrityError
from veizik_base.files import write_atomically
from veizik_base.report import Reporter
from veizik_installer.download import TELL_PUBLISHER, MissingError, read
from veizik_installer.index import Index
from veizik_installer.machine import version_key
from veizik_installer.model_records import AcceptedModel, ModelRecords
from veizik_installer.sources import Source
from veizik_installer.store import PublisherFolder
from veizik_installer.verify import verify_model


def with_withdrawals(records: ModelRecords, index: Index) -> ModelRecords:
    """Record what the index withdraws, and what it has stopped listing after a theft of keys."""
    listed = {entry.accepted for entry in index.models}
    usable = {entry.accepted for entry in index.offered_models}
    for slot in records.slots:
        if slot.previous not in usable:
            records = records.with_slot(replace(slot, previous=None))
    # One that an update has replaced stays on record, since a server may still be running it.
    delisted = set(records.delisted) - {model.sha256 for model in listed}
    delisted |= {model.sha256 for model in records.kept if model not in listed}
    return replace(records, withdrawn=index.withdrawn_models, delisted=tuple(sorted(delisted)))


def newest(index: Index, engine: str) -> dict[str, AcceptedModel]:
    """Return each model's newest version that this engine runs, or failing that its newest."""
    ordered = sorted(
        index.offered_models,
        key=lambda it: (version_key(it.min_engine) <= version_key(engine), version_key(it.version)),
    )
    return {entry.key: entry.accepted for entry in ordered}


def is_intact(publisher: PublisherFolder, model: AcceptedModel) -> bool:
    return disk.has_digest(publisher.catalogue(model), model.sha256)


def fetch(
    publisher: PublisherFolder,
    release: Source,
    records: ModelRecords,
    offered: Mapping[str, AcceptedModel],
    reporter: Reporter,
) -> ModelRecords:
    """Fetch the catalogues that are new or damaged, and return records that name only sound ones.

    One that the source lacks is left out with a warning, so that it stops no other update.
    """

    def have(model: AcceptedModel | None) -> AcceptedModel | None:
        if model is None or is_intact(publisher, model):
            return model
        try:
            _download(publisher, release, model)
        except MissingError as error:
            reporter.warn(f"{model.label} is left out. {error.message}")
            return None
        return model

    for key in sorted({*offered, *(slot.key for slot in records.slots)}):
        slot = records.slot(key)
        # A withdrawn version that was never pulled stays, so that asking for it says why it fails.
        withdrawn = slot.offered and not slot.current and not records.is_usable(slot.offered)
        wanted = offered.get(key, slot.offered if withdrawn else None)
        slot = replace(
            slot, offered=have(wanted), current=have(slot.current), previous=have(slot.previous)
        )
        records = records.with_slot(slot)
    return records


def _download(publisher: PublisherFolder, release: Source, model: AcceptedModel) -> None:
    remote, path = release.file(model.file_name, model.tag), publisher.catalogue(model)
    data = read(remote, model.size)
    if hashlib.sha256(data).hexdigest() != model.sha256:
        raise IntegrityError(
            f"{remote.address} does not have the digest that was signed for it.", TELL_PUBLISHER
        )
    disk.remove(path)
    write_atomically(path, data)
    verify_model(path, model)
