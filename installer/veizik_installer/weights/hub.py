"""Fetches pinned files from the Hugging Face Hub into its cache.

The bytes come through our own downloader, because huggingface_hub neither resumes in a later run
nor stops at a pinned size.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from huggingface_hub import constants

from veizik_base import disk
from veizik_base.errors import IntegrityError, UnavailableError
from veizik_base.platform.accounts import keep_private, make_folder
from veizik_base.report import Reporter
from veizik_base.timeouts import within
from veizik_installer.download import download
from veizik_installer.partial import bytes_held
from veizik_installer.remote import Remote
from veizik_installer.weights.cache import Snapshot, is_named
from veizik_installer.weights.digest_cache import DigestCache
from veizik_installer.weights.hub_client import GatedError, HubClient
from veizik_manifests.catalogue import File
from veizik_manifests.digests import Digests


def fetch(
    snapshot: Snapshot,
    files: Sequence[tuple[Path, File]],
    digests: DigestCache,
    reporter: Reporter,
    copy_of: Callable[[File], Remote] | None = None,
) -> list[Path]:
    """Download the files that are missing or damaged, and return the paths of them all.

    Each file is paired with the path where it may already be. `copy_of` replaces the Hub.
    """
    blobs = snapshot.blob(files[0][1]).parent
    if not is_named():
        keep_private(blobs.parent)  # The repository may be private.
    if all(digests.is_sound(path, file) for path, file in files):
        return [path for path, _ in files]

    def is_at(path: Path, file: File) -> bool:
        return path.is_file() and digests.matches(path, file)

    lock = blobs.parent.parent / ".locks" / blobs.parent.name
    with disk.changing(lock, reporter), closing(HubClient(reporter)) as client:
        make_folder(blobs)
        wanted = {
            file: snapshot.blob(file) for _, file in files if not is_at(snapshot.path(file), file)
        }
        absent = [file for file, blob in wanted.items() if not is_at(blob, file)]
        disk.require_space(blobs, sum(file.size - bytes_held(wanted[file]) for file in absent))
        for file, blob in wanted.items():
            if file in absent and copy_of:
                digests.record(
                    blob, download(copy_of(file), blob, file.size, file.sha256, reporter)
                )
            elif file in absent:
                digests.record(blob, _download(client, snapshot, file, reporter))
            _link(blob, snapshot.path(file))
    return [snapshot.path(file) for _, file in files]


def obstacle(snapshot: Snapshot, file: File, seconds: float) -> str | None:
    """Try the download once, for at most `seconds`. Return why it fails, or None if it works."""

    def probe() -> None:
        with closing(HubClient()) as hub, hub.file(*snapshot, file.name).open(0):
            pass

    try:
        within(seconds, probe)  # A name lookup has no time limit of its own.
    except TimeoutError:
        return f"{constants.ENDPOINT} does not answer."
    except UnavailableError as error:
        return error.message
    return None


def _download(client: HubClient, snapshot: Snapshot, file: File, reporter: Reporter) -> Digests:
    try:
        remote, label = client.file(*snapshot, file.name), f"Fetching {file.name}"
        return download(remote, snapshot.blob(file), file.size, file.sha256, reporter, label)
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
    with suppress(OSError):
        name.symlink_to(os.path.relpath(blob, name.parent))
    if not name.exists():
        blob.replace(name)  # huggingface_hub does the same on a disk that has no links.
