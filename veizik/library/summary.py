"""Describes a model for `models` and `show`. The keys are those of their JSON."""

from contextlib import suppress
from typing import Any

from veizik.library.choice import choose_download, nearest
from veizik.library.library import Entry, local_weights
from veizik.library.originals import CHECKPOINT, catalogue_originals
from veizik.library.store import WeightsStore
from veizik.model.gguf_header import read_header
from veizik.model.modes import DEFAULT_MODE, MODES, Mode, mode_for
from veizik.prompt.thinking import cannot_think
from veizik_base.errors import InputError


def summarise(entry: Entry, store: WeightsStore) -> dict[str, Any]:
    model, here = entry.model, local_weights(entry, store)
    return {
        "key": model.key,
        "name": model.name,
        "kind": model.kind,
        "version": model.version or None,
        "private": model.private,
        "weights": [str(each.path) for each in here],
        "types": [each.type if each.role == "model" else each.role for each in here],
        "bytes": sum(each.size for each in here),
        "local": bool(entry.imported),
        "vision": "--image" in model.options,
        "video": "--video" in model.options,
        # For other models only the chat template knows, and reading that takes the engine.
        "thinking": model.thinking is not None if _thinking_is_known(entry) else None,
        "licence": model.licence or None,
        "architecture": model.architecture,
        "context": _context(entry),
        "download_bytes": _download_size(entry, MODES[DEFAULT_MODE], named=False),
        "origin": entry.origin or None,
        "revision": entry.revision or None,
    }


def details(entry: Entry, store: WeightsStore) -> dict[str, Any]:
    """Return the summary, with each mode's download and each file that is here."""
    modes = {} if entry.imported else MODES
    return summarise(entry, store) | {
        "mode_download_bytes": {name: _download_size(entry, mode) for name, mode in modes.items()},
        "files": [
            {
                "path": str(path),
                "type": each.type,
                "role": each.role,
                "size": pin.size,
                "sha256": pin.sha256,
            }
            for each in local_weights(entry, store)
            for path, pin in each.files
        ],
    }


def _thinking_is_known(entry: Entry) -> bool:
    return entry.model.thinking is not None or cannot_think(entry.model)


def _context(entry: Entry) -> int | None:
    """Return the most tokens that the model was trained to hold, if that is known."""
    shape = entry.model.shape
    context = shape.get("max_seq_length", shape.get("max_position_embeddings"))
    if context is None and entry.imported and entry.imported[0].type != CHECKPOINT:
        with suppress(InputError):  # Release 0.1.0 did not record it.
            context = read_header(entry.imported[0].files[0][0]).number("context_length")
    return context if context and isinstance(context, int) else None


def _download_size(entry: Entry, mode: Mode, *, named: bool = True) -> int | None:
    """Return what `pull` would fetch on a machine that has none of the model's files."""
    if entry.imported:
        return sum(each.size for each in entry.imported) if entry.revision else None
    originals = catalogue_originals(entry.model)
    mode = mode_for(mode, entry.model.kind)
    as_signed = entry.model.packaged and not named
    download = nearest(mode, originals) if as_signed else choose_download(mode, originals)
    if download is None:
        return None
    sees = "--image" in entry.model.options and download.type != CHECKPOINT
    return download.size + next((o.size for o in originals if sees and o.role == "projector"), 0)
