"""Sends releases to a folder or GitHub. Sending twice is harmless, so a failure can be retried."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Protocol

from veizik_base.errors import UsageError
from veizik_base.files import write_atomically
from veizik_base.platform.files import sync
from veizik_base.platform.locks import mark_in_use
from veizik_base.report import Reporter
from veizik_installer import web
from veizik_installer.addresses import GITHUB_PREFIX, repository_of
from veizik_installer.download import download
from veizik_installer.index import SUMS_NAME, write_sums
from veizik_installer.install_script import remove_other_scripts, write_scripts
from veizik_installer.publish.github_releases import GitHubReleases
from veizik_installer.publish.metadata import MetadataSet
from veizik_installer.publish.shipment import Shipment
from veizik_installer.sources import Folder, Source
from veizik_installer.store import STABLE


class Destination(Protocol):
    def current(self) -> Source | None:
        """Return the source of the newest metadata that it serves, if there is any."""

    def time(self) -> datetime | None:
        """Return the time by the destination's own clock, if it has one."""
        return None

    def tags(self) -> set[str]:
        """Return the release tags that are already taken."""
        return set()

    def check(self, name: str, size: int) -> None:
        """Raise UsageError if it could never hold this pack."""
        return

    def send(self, metadata: MetadataSet, shipment: Shipment) -> None:
        """Add the files that it lacks, and only then the metadata that names them."""


@contextmanager
def open_destinations(names: Sequence[str], reporter: Reporter) -> Iterator[dict[str, Destination]]:
    """Open destinations whose names `sources.normalise` returned, locking each folder."""
    folders = {Path(name).resolve() for name in names if name.startswith("/")}
    with ExitStack() as stack:
        # Every command locks them in the same order, so that two never wait for each other.
        for folder in sorted(filter(Path.is_dir, folders)):
            stack.callback(os.close, _lock(folder, reporter))
        yield {name: stack.enter_context(_open(name, reporter)) for name in names}


def _lock(folder: Path, reporter: Reporter) -> int:
    """Wait for other copies of the state to finish with a folder. A lock file would be served."""
    with suppress(BlockingIOError):
        return mark_in_use(folder)
    reporter.note(f"Waiting for another veizik command to finish with {folder}")
    while True:
        time.sleep(0.05)
        with suppress(BlockingIOError):
            return mark_in_use(folder)


@contextmanager
def _open(name: str, reporter: Reporter) -> Iterator[Destination]:
    if name.startswith("/"):
        yield _FolderDestination(Path(name), reporter)
    elif name.startswith(GITHUB_PREFIX):
        with closing(web.Client()) as client:
            yield GitHubReleases(client, repository_of(name), reporter)
    else:
        raise UsageError(
            f"veizik can't upload to {name}.",
            "Release to a folder and copy that to the mirror, or to github:OWNER/REPO.",
        )


class _FolderDestination(Destination):
    def __init__(self, folder: Path, reporter: Reporter) -> None:
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is not a folder.", "Give --to a folder.")
        self._folder, self._reporter = folder, reporter

    def current(self) -> Source | None:
        return Folder(self._folder)

    def send(self, metadata: MetadataSet, shipment: Shipment) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for file in shipment.files:
            path = self._folder / file.name
            if not shipment.is_at(file, path) and (kept := shipment.kept_copy(file)):
                download(kept, path, file.size, file.sha256, self._reporter, f"Copying {path.name}")
                sync(path)
        listed = [
            entry
            for entry in shipment.packs
            if STABLE in entry.channels or (self._folder / entry.pack.file_name).exists()
        ]
        write_atomically(self._folder / SUMS_NAME, write_sums(listed))
        metadata.write(self._folder, served=True)
        # The script comes last, because its client installs only once the index names it.
        write_scripts(self._folder, shipment.scripts, self._reporter)
        if any(STABLE in entry.channels for entry in shipment.index.clients):
            remove_other_scripts(self._folder, shipment.scripts)
