"""Deletes files from the Hugging Face cache."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from veizik_installer.partial import partial_path, record_path

_LOG = logging.getLogger(__name__)


def delete_from_cache(path: Path) -> int:
    """Delete a file under every name that its repository has for it. Return the bytes freed."""
    repository = repository_of(path)
    if repository is None or not os.path.isfile(path):  # noqa: PTH113 (it may be closed to us)
        return 0
    target = path.resolve()
    freed = target.stat().st_size if target.is_relative_to(repository.resolve()) else 0
    entries = sorted(repository.rglob("*"), reverse=True)
    for name in names_of(path):
        name.unlink()
    for folder in (*entries, repository):
        with suppress(OSError):
            folder.rmdir()
    return freed or _sweep_shared_blob(target, repository.parent.resolve())


def delete_unfinished(path: Path, sha256: str) -> int:
    """Delete what a stopped download of the file at `path` left. Return the bytes freed."""
    if (repository := repository_of(path)) is None:
        return 0
    blob = repository / "blobs" / sha256
    delete_from_cache(record_path(blob))
    return delete_from_cache(partial_path(blob))


def names_of(path: Path) -> list[Path]:
    """Return a cached file and every link to it in its repository."""
    repository, target = repository_of(path), path.resolve()
    entries = repository.rglob("*") if repository else [path]
    return sorted(each for each in entries if each.resolve() == target)


def repository_of(path: Path) -> Path | None:
    return next((each for each in path.parents if each.name.startswith("models--")), None)


def _sweep_shared_blob(blob: Path, cache: Path) -> int:
    """Delete a file of the store that repositories share, if the last link to it has gone."""
    if not blob.is_relative_to(cache / "blobs"):
        return 0
    # huggingface_hub's public functions delete only whole revisions. This one is private, so
    # another release may lack it or fail in any way. The file then stays, and the removal goes on.
    try:
        from huggingface_hub.utils._shared_blobs import sweep_shared_blob

        size = blob.stat().st_size
        sweep_shared_blob(blob, cache_dir=cache)
    except Exception as error:
        _LOG.debug("%s stays, because huggingface_hub could not delete it: %r", blob, error)
        return 0
    return 0 if blob.exists() else size
