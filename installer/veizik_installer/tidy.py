"""Removes the files in the store that no record names."""

from contextlib import suppress
from pathlib import Path

from veizik_base import disk
from veizik_base.errors import VeizikError
from veizik_installer.store import PublisherFolder, Store


def tidy(store: Store, *, keep_downloads: bool) -> None:
    """Remove unused files, skipping any that can't be removed. The caller must lock the store."""
    unused = list(store.folder.glob(".*.partial"))
    for publisher in store.publishers():
        with suppress(VeizikError, OSError):
            unused += _unused_paths(publisher, keep_downloads)
    for path in unused:
        with suppress(OSError):
            disk.remove_unless_in_use(path)


def _unused_paths(publisher: PublisherFolder, keep_downloads: bool) -> list[Path]:
    record = publisher.read()
    kept = record.kept if record else []
    named = {
        path for it in kept for path in (publisher.pack_folder(it), publisher.archive(it.sha256))
    }
    named |= {publisher.catalogue(model) for model in (record.models.kept if record else ())}
    found = [
        *publisher.path.glob(".*.partial"),
        *publisher.trust.glob("tmp*"),
        *disk.entries(publisher.packs),
        *disk.entries(publisher.models),
        *([] if keep_downloads else disk.entries(publisher.archives)),
    ]
    return [path for path in found if path not in named]
