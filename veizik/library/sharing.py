"""Tracks the files that an adapter shares with its base: who needs them, and who holds them."""

from collections.abc import Iterator
from contextlib import suppress

from veizik.model.catalogue import packaged_model
from veizik.model.model import Model, Variant
from veizik.model.store import WeightsStore
from veizik_base.errors import IntegrityError
from veizik_base.schema import JsonReader
from veizik_installer.model_records import AcceptedModel
from veizik_installer.store import Store
from veizik_installer.verify import verify_model


def release_of(model: Model, variant: Variant, own: AcceptedModel) -> AcceptedModel:
    """Return the version of a vendor's model that holds a variant: `own`, or else its base."""
    if not model.base or variant not in model.borrowed:
        return own
    return JsonReader(f"The catalogue of {own.label}").convert(model.base.entry, AcceptedModel)


def needed_by(store: WeightsStore, key: str) -> Iterator[Variant]:
    """Yield a model's downloads, its converted files and its base's files.

    A damaged record yields nothing, since removing is the cure for it.
    """
    with suppress(IntegrityError):
        yield from store.pulled(key)
    with suppress(IntegrityError):
        yield from store.converted(key)
    yield from borrowed_by(store, key)


def borrowed_by(store: WeightsStore, key: str) -> Iterator[Variant]:
    """Yield the files of an import's base, or of each version of a vendor's model that is kept."""
    with suppress(IntegrityError):
        yield from imported.borrowed if (imported := store.imported(key)) else ()
    for publisher in Store(store.site.data).publishers():
        with suppress(IntegrityError):
            slot = record.slot(key) if (record := publisher.read()) else None
            for pulled in filter(None, (slot.current, slot.previous) if slot else ()):
                package = verify_model(publisher.catalogue(pulled), pulled)
                yield from store.usual_places(packaged_model(package))
