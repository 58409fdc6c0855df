"""Describes a model for `models` and `show`. The keys are those of their JSON."""

from contextlib import suppress
from typing import Any

from veizik.model.choice import downloads
from veizik.model.gguf_header import read_header
from veizik.model.model import CHECKPOINT, Model, Repository
from veizik.model.modes import MODES, Mode
from veizik.model.store import WeightsStore
from veizik.prompt.thinking import cannot_think
from veizik_base.errors import InputError


def summarise(model: Model, store: WeightsStore) -> dict[str, Any]:
    here, source = store.here(model), model.source
    # For other models only the chat template knows, and reading that takes the engine.
    thinking_is_known = model.thinking is not None or cannot_think(model)
    return {
        "key": model.key,
        "name": model.name,
        "kind": model.kind,
        "version": model.version or None,
        "private": model.private,
        "weights": [str(each.path) for each in here],
        "types": [each.type if each.role == "model" else each.role for each in here],
        "bytes": sum(each.size for each in here),
        "local": model.imported,
        "vision": model.sees,
        "video": "--video" in model.options,
        "thinking": model.thinking is not None if thinking_is_known else None,
        "licence": model.licence or None,
        "architecture": model.architecture,
        "context": _context(model),
        "download_bytes": _download_size(model, None),
        "origin": model.origin or None,
        "revision": source.revision if isinstance(source, Repository) else None,
    }


def details(model: Model, store: WeightsStore) -> dict[str, Any]:
    """Return the summary, with each mode's download and each file that is here."""
    modes = {} if model.imported else MODES
    return summarise(model, store) | {
        "mode_download_bytes": {name: _download_size(model, mode) for name, mode in modes.items()},
        "files": [
            {
                "path": str(path),
                "type": each.type,
                "role": each.role,
                "size": file.size,
                "sha256": file.sha256,
            }
            for each in store.here(model)
            for path, file in each.placed
        ],
    }


def _context(model: Model) -> int | None:
    """Return the most tokens that the model was trained to hold, if that is known."""
    context = model.shape.get("max_seq_length", model.shape.get("max_position_embeddings"))
    if context is None and model.imported and model.variants[0].type != CHECKPOINT:
        with suppress(InputError):  # An import's record may lack it.
            context = read_header(model.variants[0].paths[0]).number("context_length")
    return context if context and isinstance(context, int) else None


def _download_size(model: Model, mode: Mode | None) -> int | None:
    return sum(each.size for each in downloads(model, mode)) or None
