"""Finds files in the Hugging Face cache, without the cost of importing its library."""

import os
from pathlib import Path
from typing import NamedTuple

from veizik_manifests.catalogue import File

_NAMING = {"HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": "", "HF_HOME": "hub"}


def hub_cache() -> Path:
    """Return the cache's folder, from the variables that huggingface_hub reads, in its order."""
    for name, below in (*_NAMING.items(), ("XDG_CACHE_HOME", "huggingface/hub")):
        if value := os.environ.get(name):
            return Path(os.path.expanduser(os.path.expandvars(value)), below).absolute()  # noqa: PTH111
    return Path.home() / ".cache" / "huggingface" / "hub"


def is_named() -> bool:
    """Return whether the user chose the cache's folder, which accounts may then share."""
    return any(map(os.environ.get, _NAMING))


class Snapshot(NamedTuple):
    """One revision of a repository on the Hub."""

    repo: str
    revision: str

    def path(self, file: File) -> Path:
        return self._folder / "snapshots" / self.revision / file.name

    def blob(self, file: File) -> Path:
        return self._folder / "blobs" / file.sha256

    def find(self, file: File, *, any_revision: bool) -> Path:
        """Return where the file is, or would be. `any_revision` also finds a copy by its digest."""
        named, blob = self.path(file), self.blob(file)
        is_file = os.path.isfile  # Path.is_file would raise in a cache that is closed to us.
        return blob if any_revision and is_file(blob) and not is_file(named) else named

    @property
    def _folder(self) -> Path:
        return hub_cache() / f"models--{self.repo.replace('/', '--')}"
