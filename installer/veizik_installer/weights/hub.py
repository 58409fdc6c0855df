"""Fetches pinned files from the Hugging Face Hub into its cache.

The bytes come through our own downloader, because huggingface_hub neither resumes in a later run
nor stops at a pinned size.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from huggingface_hub import constants

from veizik_base import disk
from veizik_base.errors import IntegrityError, UnavailableError
from veizik_base.report import Reporter
from veizik_base.timeouts import within
from veizik_installer.download import Remote, download, partial_path
from veizik_installer.weights.cache import blob_path, snapshot_path
from veizik_installer.weights.digest_cache import DigestCache, Pin
from veizik_installer.weights.hub_client import GatedError, HubClient
from veizik_manifests.catalogue import HubFile
from veizik_manifests.digests import Digests


def fetch(
    files: Sequence[tuple[HubFile, Path]],
    digests: DigestCache,
    reporter: Reporter,
    copy_of: Callable[[HubFile], Remote] | None = None,
) -> list[Path]:
    """Download the files that are missing or damaged, and return the paths of them all.

    Each file is paired with the path where it may already be. `copy_of` replaces the Hub.
    """
    if all(_matches_pin(path, file, digests, reporter) for file, path in files):
        return [path for _, path in files]
    blobs = blob_path(files[0][0]).parent
    lock = blobs.parent.parent / ".locks" / blobs.parent.name
    with disk.changing(lock, reporter), closing(HubClient(reporter)) as client:
        blobs.mkdir(parents=True, exist_ok=True)
        wanted = [f for f, _ in files if not _matches_pin(snapshot_path(f), f, digests)]
        absent = [file for file in wanted if not _matches_pin(blob_path(file), file, digests)]
        disk.require_space(
            blobs, sum(file.size - disk.size_of(partial_path(blob_path(file))) for file in absent)
        )
        for file in wanted:
            if file in absent and copy_of:
                found = download(copy_of(file), blob_path(file), file.size, file.sha256, reporter)
                digests.record(blob_path(file), found)
            elif file in absent:
                digests.record(blob_path(file), _download(client, file, reporter))
            _link(blob_path(file), snapshot_path(file))
    return [snapshot_path(file) for file, _ in files]


def obstacle(file: HubFile, seconds: float) -> str | None:
    """Try the download once, for at most `seconds`. Return why it fails, or None if it works."""

    def probe() -> None:
        with closing(HubClient()) as hub, hub.file(file.repo, file.revision, file.name).open(0):
            pass

    try:
        within(seconds, probe)  # A name lookup has no time limit of its own.
    except TimeoutError:
        return f"{constants.ENDPOINT} does not answer."
    except UnavailableError as error:
        return error.message
    return None


def _matches_pin(
    path: Path, file: HubFile, digests: DigestCache, reporter: Reporter | None = None
) -> bool:
    if not path.is_file():
        return False
    matches = digests.matches(path, Pin(file.name, file.size, file.sha256))
    if reporter and not matches:
        reporter.warn(f"{path} does not match its digest, so it is fetched again.")
    return matches


def _download(client: HubClient, file: HubFile, reporter: Reporter) -> Digests:
    try:
        remote = client.file(file.repo, file.revision, file.name)
        label = f"Fetching {file.name}"
        return download(remote, blob_path(file), file.size, file.sha256, reporter, label)
    except IntegrityError as error:
        hint = "Nothing was kept. Try again, or name another mirror in HF_ENDPOINT."
        raise IntegrityError(error.message, hint) from error
    except GatedError:
        raise
    except UnavailableError as error:
        hint = (
            "The same pull goes on from where this one stopped. Check the network and proxy, "
            "HF_ENDPOINT if you use a mirror, and HF_TOKEN if the repository is private."
        )
        raise UnavailableError(error.message, f"{error.hint}\n{hint}".strip()) from error


def _link(blob: Path, name: Path) -> None:
    name.parent.mkdir(parents=True, exist_ok=True)
    name.unlink(missing_ok=True)
    try:
        name.symlink_to(os.path.relpath(blob, name.parent))
    except OSError:
        blob.replace(name)  # huggingface_hub does the same on a disk that has no links.
