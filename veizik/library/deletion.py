"""Deletes downloads and converted files."""

import logging
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from veizik.model.model import Local, Variant
from veizik.model.store import WeightsStore
from veizik.site import Site
from veizik_base.errors import IntegrityError
from veizik_installer.weights.deletion import delete_from_cache, delete_unfinished

_LOG = logging.getLogger(__name__)


class Remover:
    """Deletes files, and counts the bytes freed. An imported file always stays.

    With `removing`, the downloads of the other models stay too.
    """

    def __init__(self, store: WeightsStore, removing: str | None = None) -> None:
        self._store, self.freed = store, 0
        imports = [each for each in store.readable_imports() if isinstance(each.source, Local)]
        kept = [variant for each in imports for variant in each.variants]
        for key in store.recorded() if removing else ():
            with suppress(IntegrityError):
                kept += store.pulled(key) if key != removing else ()
        self._kept = {path.resolve() for each in kept for path in each.paths}

    def remove(self, key: str, cached: Iterable[Variant] = ()) -> None:
        """Delete a model's files and its records."""
        store, variants = self._store, list(cached)
        with suppress(IntegrityError):  # Removing is the cure for a damaged record.
            variants += store.all_converted(key)
        with suppress(IntegrityError):
            variants += store.pulled(key)
        for variant in variants:
            self.delete(variant)
        self.delete_packaged(store.packaged_files(key))
        if store.records_folder(key).is_dir():
            shutil.rmtree(store.records_folder(key))

    def delete(self, variant: Variant) -> None:
        for path, file in variant.placed:
            if path.resolve() in self._kept:
                _LOG.debug("%s stays, because it was imported or another model needs it.", path)
            elif path.is_relative_to(self._store.packaged_folder):
                self.delete_packaged([path])
            elif path.parent == self._store.converted_folder:
                path.unlink(missing_ok=True)
                self.freed += file.size
            else:
                self.freed += delete_from_cache(path) + delete_unfinished(path, file.sha256)

    def delete_packaged(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path.is_file() and path.resolve() not in self._kept:
                self.freed += path.stat().st_size
                path.unlink()
                with suppress(OSError):  # It has other parts still.
                    path.parent.rmdir()


def remove_all(site: Site) -> int:
    """Remove every model, and return the bytes freed."""
    store = WeightsStore(site)
    remover = Remover(store)
    for key in store.recorded():
        remover.remove(key)
    imported = any(store.packaged_folder.glob("*/*/*"))  # Only an imported file is left there.
    for path in store.folder.glob("*/"):
        if not (imported and path == store.packaged_folder):
            shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        store.folder.rmdir()
    return remover.freed
