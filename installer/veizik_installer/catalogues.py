"""Keeps a machine's copies of the models' signed catalogues in step with the index."""

import hashlib
from collections.abc import Mapping

from veizik_base import disk
from veizik_base.errors import IntegrityError
from veizik_base.files import write_atomically
from veizik_base.report import Reporter
from veizik_installer.download import MissingError, read
from veizik_installer.index import Index
from veizik_installer.machine import version_key
from veizik_installer.model_records import AcceptedModel
from veizik_installer.remote import TELL_PUBLISHER
from veizik_installer.slots import Slot
from veizik_installer.sources import Source
from veizik_installer.store import PublisherFolder, PublisherRecord
from veizik_installer.verify import verify_model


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
    record: PublisherRecord,
    offered: Mapping[str, AcceptedModel],
    reporter: Reporter,
) -> PublisherRecord:
    """Fetch the catalogues that are new or damaged, and return a record that names only sound ones.

    One that the source lacks is left out with a warning, so that it stops no other update.
    """

    def have(model: AcceptedModel | None) -> AcceptedModel | None:
        if model is None:
            return None
        try:
            obtain(publisher, release, model)
        except MissingError as error:
            reporter.warn(f"{model.label} is left out. {error.message}")
            return None
        return model

    for key in sorted({*offered, *record.models}):
        slot = record.slot(key)
        # A withdrawn version that was never pulled stays, so that asking for it says why it fails.
        withdrawn = slot.offered and not slot.current and record.withdrawals.reason(slot.offered.id)
        wanted = offered.get(key, slot.offered if withdrawn else None)
        sound = Slot(have(wanted), have(slot.current), have(slot.previous), held=have(slot.held))
        record = record.with_slot(key, sound)
    return record


def obtain(publisher: PublisherFolder, release: Source, model: AcceptedModel) -> None:
    """Download and check a model's catalogue, unless it is here and intact."""
    if is_intact(publisher, model):
        return
    remote, path = release.file(model.file_name, model.tag), publisher.catalogue(model)
    data = read(remote, model.size)
    if hashlib.sha256(data).hexdigest() != model.sha256:
        raise IntegrityError(
            f"{remote.address} does not have the digest that was signed for it.", TELL_PUBLISHER
        )
    disk.remove(path)
    write_atomically(path, data)
    verify_model(path, model)
