"""Connects the service to its store of private models, and knows which models that holds.

The list is kept in the database, because the vendor's other commands may lack the store's
credentials.
"""

import json
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from veizik_base.addresses import is_loopback
from veizik_base.blobs import BlobStore, FolderStore, S3Store, open_store
from veizik_base.errors import InputError, UsageError, VeizikError
from veizik_base.schema import JsonReader, Schema
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.storage.database import Transaction, setting
from veizik_licensing.protocol import ALL_PUBLIC
from veizik_manifests.model_note import ModelNote

_LOG = logging.getLogger(__name__)
_SETTING, _CATALOGUE = "private models", "catalogue"


class _Listing(Schema, frozen=True):
    format: int = 1
    folder: str | None = None
    models: tuple[str, ...] = ()
    public: tuple[str, ...] = ()  # the ones among them that `all` covers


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
        listing = _list(store)
    except VeizikError as error:
        _LOG.warning("Private models can't be fetched yet. %s %s", error.message, error.hint)
        with service.reading() as tx:
            listing = _stored(tx)
    listing = replace(listing, folder=store.location if isinstance(store, FolderStore) else None)
    with service.writing("service") as tx:
        tx.put(schema.settings, name=_SETTING, value=json.dumps(listing.to_json()))


def record_catalogue(service: Service, keys: Iterable[str]) -> None:
    """Store the keys of the public models that come with the program."""
    with service.writing("service") as tx:
        tx.put(schema.settings, name=_CATALOGUE, value=",".join(keys))


def known_models(service: Service) -> list[str]:
    with service.reading() as tx:
        return list(_stored(tx).models)


def review(tx: Transaction, before: Sequence[str], after: Sequence[str]) -> dict[str, list[str]]:
    """Return the models that a change of terms takes away, and the names that are not known.

    `all` does not cover a name that is not known, since that may be a private model's.
    """
    listing = _stored(tx)
    public = {ALL_PUBLIC, *listing.public, *setting(tx.db, _CATALOGUE).split(",")}
    covered = {*after, *public} if not after or ALL_PUBLIC in after else set(after)
    return {
        "models_removed": [name for name in before or [ALL_PUBLIC] if name not in covered],
        "unknown_models": [it for it in after if it not in public and it not in listing.models],
    }


def publishers_note(store: BlobStore) -> ModelNote | None:
    """Return the publisher's note, or None if it can't be read."""
    try:
        return ModelNote.read_from(store)
    except VeizikError as error:
        _LOG.warning(
            "No private model is given out. %s Run `veizik publish refresh`.", error.message
        )
        return None


def _stored(tx: Transaction) -> _Listing:
    """Return the vendor's own models as the store last listed them. A folder is read again."""
    listing = JsonReader("The list of models").parse(setting(tx.db, _SETTING) or "{}", _Listing)
    if listing.folder:
        with suppress(InputError):
            return _list(FolderStore(Path(listing.folder)))
    return listing


def _list(store: BlobStore) -> _Listing:
    public = tuple((publishers_note(store) or ModelNote()).public)
    return _Listing(models=tuple(sorted({*store.models(), *public})), public=public)
