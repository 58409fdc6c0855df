"""Lists the files that one destination must hold, and finds the state's copy of each."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from veizik_base import disk
from veizik_base.errors import UnavailableError
from veizik_base.report import Reporter
from veizik_installer.download import LocalFile, sha256_of
from veizik_installer.index import Index, ModelEntry
from veizik_installer.parts import Slice
from veizik_installer.publish.models import Models
from veizik_installer.publish.packs import Packs
from veizik_installer.remote import Remote


@dataclass(frozen=True, kw_only=True)
class ReleaseFile:
    name: str
    size: int
    sha256: str
    tag: str  # the GitHub release that holds it
    path: Path  # where the state keeps it
    start: int = 0  # its place in that file, if it is one part
    is_weights: bool = False


class Shipment:
    """What the index offers in some channels. Only a `thorough` one reads weights to check them."""

    def __init__(
        self,
        index: Index,
        packs: Packs,
        models: Models,
        *,
        scripts: dict[str, bytes],
        channels: set[str],
        thorough: bool,
        reporter: Reporter,
    ) -> None:
        self.index, self._thorough, self._reporter = index, thorough, reporter
        self.scripts = scripts
        self.packs = [*index.offered, *index.offered_clients]
        self.files = [
            ReleaseFile(
                name=it.pack.file_name,
                size=it.size,
                sha256=it.sha256,
                tag=it.tag,
                path=packs.path(it.pack),
            )
            for it in self.packs
            if channels & set(it.channels)
        ]
        for entry in index.offered_models:
            if channels & set(entry.channels):
                self.files += _files_of(entry, models)

    def is_at(self, file: ReleaseFile, path: Path) -> bool:
        if file.is_weights and not self._thorough:
            return disk.size_of(path) == file.size
        return disk.has_digest(path, file.sha256)

    def kept_copy(self, file: ReleaseFile) -> Remote | None:
        """Return the state's copy, or warn and return None if it is missing or damaged.

        One lost file must not stop a refresh or a withdrawal.
        """
        kept = Slice(LocalFile(file.path), file.start, file.size)
        with suppress(UnavailableError):
            if sha256_of(kept) == file.sha256:
                return kept
        self._reporter.warn(
            f"The destination lacks {file.name}, and {file.path.parent} has no sound copy. Nobody "
            "can install it from there until you restore it and release again, or withdraw it."
        )
        return None


def _files_of(entry: ModelEntry, models: Models) -> Iterator[ReleaseFile]:
    yield ReleaseFile(
        name=entry.file_name,
        size=entry.size,
        sha256=entry.sha256,
        tag=entry.tag,
        path=models.catalogue_path(entry),
    )
    for blob in () if entry.private else entry.blobs:
        start = 0
        for name, part in blob.released_as.items():
            yield ReleaseFile(
                name=name,
                size=part.size,
                sha256=part.sha256,
                tag=entry.tag,
                path=models.blob_path(blob.sha256),
                start=start,
                is_weights=True,
            )
            start += part.size
