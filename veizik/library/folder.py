"""Finds pinned weights in a folder, whatever their names, for `pull --from`."""

import os
from collections import defaultdict
from itertools import islice
from pathlib import Path

from veizik_base import disk
from veizik_base.errors import InputError, UsageError
from veizik_installer.download import LocalFile
from veizik_installer.model_records import AcceptedModel
from veizik_installer.parts import released_weights
from veizik_installer.remote import Remote
from veizik_installer.sources import Folder
from veizik_manifests.catalogue import File

_MAX_FILES = 100_000


class WeightsFolder:
    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise InputError(f"There is no folder {path}.", "Give --from a folder of weights.")
        self._path = path
        walk = (Path(parent, name) for parent, _, names in os.walk(path) for name in names)
        files = sorted(islice(walk, _MAX_FILES + 1))
        if len(files) > _MAX_FILES:
            raise UsageError(f"{path} has over {_MAX_FILES:,} files.", "Name a folder inside it.")
        self._by_size: dict[int, list[Path]] = defaultdict(list)
        for file in filter(os.path.isfile, files):
            self._by_size[disk.size_of(file)].append(file)

    def find(self, pin: File) -> Remote:
        """Return the file that has the pin's size. Whoever copies it checks its digest."""
        found = self._by_size.get(pin.size, [])
        if not found:
            raise InputError(
                f"{self._path} has no copy of {pin.name}, which has {pin.size:,} bytes.",
                "Copy that file there, or add --mode to ask for the weights that the folder has.",
            )
        found = sorted(found, key=lambda path: pin.sha256 not in path.name)
        sound = (path for path in found[:-1] if disk.has_digest(path, pin.sha256))
        return LocalFile(next(sound, found[-1]))

    def find_packaged(self, model: AcceptedModel, pin: File) -> Remote:
        """Do as `find` does, but also take the parts in which a release holds a large file."""
        names = [
            name for blob in model.blobs if blob.sha256 == pin.sha256 for name in blob.released_as
        ]
        if all((self._path / name).is_file() for name in names):
            return released_weights(Folder(self._path), model, pin.sha256)
        return self.find(pin)
