"""Finds the store that a client is installed in, and keeps a running client's files there."""

from contextlib import suppress
from functools import cache

from veizik.site import Site
from veizik.site.client import Client, running_client
from veizik_base.platform.locks import mark_in_use
from veizik_installer.store import PublisherFolder, Store


@cache
def hold_client() -> int | None:
    """Keep the running client's files until this process ends, and return the mark's descriptor."""
    with suppress(OSError):
        if client := running_client():
            return mark_in_use(client.path, shared=True)
    return None


def store_of(client: Client) -> Store | None:
    """Return the store that holds a client, or None if it was only unpacked."""
    if client.path.match("*/publishers/*/clients/*"):
        return Store(client.path.parents[3])
    return None


def find_client(site: Site) -> tuple[Store, PublisherFolder] | None:
    """Return where the running client is installed, or in an install by pip the site's client.

    The administrator's commands mean the system's client, whichever veizik runs them.
    """
    store, client = Store(site.data), running_client()
    if client is None or site == Site.of_system():
        origin = store.origin() if store.has_client() else None
        if origin and (publisher := store.publisher(origin.root_sha256)).linked_client():
            return store, publisher
    if client and (own := store_of(client)):
        return own, PublisherFolder(client.path.parents[1])
    return None
