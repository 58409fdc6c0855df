"""Finds the weights at a path that the user gave."""

import logging
import os
from pathlib import Path

from veizik_base.errors import InputError

_LOG = logging.getLogger(__name__)
_DEPTH = 3  # Enough for a Hugging Face cache entry: snapshots/REVISION/FOLDER.
_MAX_ENTRIES = 20_000
WHAT_TO_NAME = "Name a GGUF file, a Hugging Face checkpoint folder, or a folder that holds either."


def scan(path: Path) -> tuple[list[Path], list[Path]]:
    """Return the GGUF files and checkpoints at or under `path`. Raise InputError if it has none."""
    if os.path.isfile(path):  # noqa: PTH113 (never raises, so the listing says what is wrong)
        if path.suffix == ".safetensors" or path.name == "config.json":
            return [], [path.parent]
        return [path], []
    files: list[Path] = []
    checkpoints: list[Path] = []
    level, seen = [path], 0
    for depth in range(_DEPTH + 1):
        folders, level = level, []
        for folder in folders:
            listing = _listing(folder, required=depth == 0)
            seen += len(listing)
            if seen > _MAX_ENTRIES:
                raise InputError(
                    f"{path} holds more than {_MAX_ENTRIES:,} files.",
                    "Name the weights' own file or folder.",
                )
            here = [
                Path(e.path) for e in listing if e.name.lower().endswith(".gguf") and e.is_file()
            ]
            names = [entry.name for entry in listing]
            # A GGUF repository often carries a config.json too.
            if any(".safetensors" in n for n in names) or ("config.json" in names and not here):
                checkpoints.append(folder)
            files += here
            # The folders of a sentence-transformers model are its parts, each with a config.json.
            if "modules.json" not in names or folder not in checkpoints:
                level += [Path(e.path) for e in listing if e.is_dir()]
    if not files and not checkpoints:
        raise InputError(f"{path} holds no GGUF file and no checkpoint.", WHAT_TO_NAME)
    return files, checkpoints


def _listing(folder: Path, *, required: bool) -> list[os.DirEntry[str]]:
    """List a folder without its hidden names, such as the `._model.gguf` that macOS leaves."""
    try:
        visible = (entry for entry in os.scandir(folder) if not entry.name.startswith("."))
        return sorted(visible, key=lambda entry: entry.name)
    except OSError as cause:
        if required:
            raise InputError(
                f"Could not read the weights at {folder}: {cause.strerror}.", WHAT_TO_NAME
            ) from cause
        _LOG.debug("The folder %s is skipped: %s.", folder, cause.strerror)
        return []
