"""Connects the service to its store of private models, and knows which models that holds.

The list is kept in the database, because the vendor's other commands may lack the store's
credentials.
"""

import json
import logging
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from veizik_base.addresses import is_loopback
from veizik_base.blobs import BlobStore, FolderStore, S3Store, open_store
from veizik_base.errors import InputError, UsageError, VeizikError
from veizik_base.schema import JsonReader, Schema
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.storage.database import setting
from veizik_manifests.model_note import ModelNote

_LOG = logging.getLogger(__name__)
_SETTING = "private models"


class _Listing(Schema, frozen=True):
    format: int = 1
    folder: str | None = None
    models: tuple[str, ...] = ()


def attach(service: Service, location: str) -> None:
    """Offer the models at `location`. Raises `UsageError` if devices could not use it.

    The store is not read here, since the service must start and renew leases without it.
    """
    store = open_store(location)
    if isinstance(store, S3Store):
        endpoint = urlsplit(store.endpoint)
        if endpoint.scheme != "https" and not is_loopback(endpoint.hostname or ""):
            raise UsageError(
                "Devices download from the S3 endpoint, and it is plain HTTP.",
                "Set AWS_ENDPOINT_URL to an https:// address that they can reach.",
            )
    service.weights = store


def record(service: Service) -> None:
    """Store the list of the models that the service offers now."""
    if (store := service.weights) is None:
        return
    try:
        models = _models_in(store)
    except VeizikError as error:
        _LOG.warning("Private models can't be fetched yet. %s %s", error.message, error.hint)
        models = known_models(service)
    folder = store.location if isinstance(store, FolderStore) else None
    listing = _Listing(folder=folder, models=tuple(models))
    with service.writing("service") as tx:
        tx.put(schema.settings, name=_SETTING, value=json.dumps(listing.to_json()))


def known_models(service: Service) -> list[str]:
    """Return the vendor's own models as the store last listed them. A folder is read again."""
    with service.reading() as tx:
        listing = JsonReader("The list of models").parse(setting(tx.db, _SETTING) or "{}", _Listing)
    if listing.folder:
        with suppress(InputError):
            return _models_in(FolderStore(Path(listing.folder)))
    return list(listing.models)


def publishers_note(store: BlobStore) -> ModelNote:
    """Return the publisher's note, or an empty one, so that a damaged note stops no download."""
    try:
        return ModelNote.read_from(store)
    except VeizikError as error:
        _LOG.warning(
            "Withdrawn files are not known. %s Run `veizik publish refresh`.", error.message
        )
        return ModelNote()


def _models_in(store: BlobStore) -> list[str]:
    return sorted({*store.models(), *publishers_note(store).public})
