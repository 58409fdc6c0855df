"""Records the digests of a user's own weights, so that each start can check them."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from veizik.library.convert.checkpoint import open_checkpoint
from veizik.library.layout import is_companion, projector_rank
from veizik.library.library import NO_IMPORTS, SHAPE_KEYS, Entry, entry_for_import, private_names
from veizik.library.originals import CHECKPOINT, PinnedWeights
from veizik.library.permission import require_allowed
from veizik.library.scan import scan
from veizik.library.store import Import, WeightsStore
from veizik.model.catalogue import names_of
from veizik.model.gguf_header import (
    Header,
    join_headers,
    read_parts,
    require_exact_tensors,
)
from veizik.model.kinds import CHAT, DOCUMENT_OFFSET, kind_of
from veizik.site.config import load_policy
from veizik.site.system import closed_to_others
from veizik_base.errors import InputError, NotAllowedError, UsageError
from veizik_base.report import Reporter
from veizik_base.schema import MODEL_KEY
from veizik_installer.weights.digest_cache import DigestCache, Pin
from veizik_manifests.catalogue import Catalogue, Model

_PROJECTOR_ARCHITECTURE = "clip"
_NAME = re.compile(rf"{MODEL_KEY.pattern}(:{MODEL_KEY.pattern})?")


@dataclass(frozen=True)
class Found:
    """Weights that have been read. They have no pins until they are hashed."""

    original: PinnedWeights
    files: tuple[Path, ...]
    architecture: str
    shape: dict[str, Any]
    header: Header | None = None  # with the tensors of all parts; None for a checkpoint
    kind: str = CHAT

    def with_pins(self, pins: Sequence[Pin]) -> "Found":
        return replace(self, original=replace(self.original, pins=tuple(pins)))


def import_weights(
    catalogue: Catalogue,
    store: WeightsStore,
    name: str,
    path: Path,
    projector: Path | None,
    reporter: Reporter,
) -> Entry:
    """Record the weights at `path` under `name`, replacing any earlier import of that name.

    The files stay where they are. Raise NotAllowedError if the publisher forbids imports.
    """
    require_imports_allowed(catalogue)
    key, namesake = check_name(catalogue, name)
    found = read_weights(path, projector)
    imported = as_import(key, pinned(found, store.digest_cache(reporter)))
    return record(catalogue, store, imported, namesake)


def record(
    catalogue: Catalogue, store: WeightsStore, imported: Import, namesake: Model | None
) -> Entry:
    """Save an import. Raise NotAllowedError if the policy forbids it.

    Raise InputError if it is for the system install, and other accounts could not read it.
    """
    entry = entry_for_import(imported, namesake)
    if policy := load_policy():
        require_allowed(policy, catalogue, entry)
    for path in (path for each in imported.originals for path, _ in each.files):
        if store.serves_others and (closed := closed_to_others(path)):
            raise InputError(
                f"Other accounts can't read {path}, because of the permissions of {closed}.",
                "Move the weights to a folder such as /srv/models, and run `chmod -R a+rX` on it.",
            )
    store.save_import(imported)
    return entry


def read_weights(path: Path, projector: Path | None) -> list[Found]:
    """Read the one model at or under `path`, in each of its types, and its projector.

    Raise InputError if a file is damaged, and UsageError if there are several models.
    """
    files, folders = scan(path)
    models = [file for file in files if not is_companion(str(file.relative_to(path)))]
    found: list[Found] = []
    for file in models or files:
        if not any(file in each.files for each in found):
            found.append(read_gguf(file))
    found += map(_checkpoint, folders)
    if projector:
        found = [each for each in found if each.original.role == "model"]
        found.append(read_projector(projector))
    require_one_model(found, path)
    projectors = [each for each in found if each.original.role == "projector"]
    projectors.sort(key=lambda each: projector_rank(each.files[0].name))  # The first one is used.
    return [each for each in found if each.original.role == "model"] + projectors


def require_imports_allowed(catalogue: Catalogue) -> None:
    if not catalogue.allow_import:
        raise NotAllowedError(NO_IMPORTS, "`veizik models` lists them.")
    if policy := load_policy():
        policy.require_imports()


def check_name(catalogue: Catalogue, name: str) -> tuple[str, Model | None]:
    """Return the key that an import called `name` gets, and the catalogue model of that name."""
    key = name.strip().casefold()
    if key in private_names(catalogue):
        raise UsageError(
            f"{key} is the name of a private model, so other weights can't have it.",
            f"Choose another name. To get that model, run: veizik pull {shlex.quote(key)}",
        )
    namesake = next((model for model in catalogue.models if key in names_of(model)), None)
    if namesake is None and not _NAME.fullmatch(key):
        raise UsageError(
            f"{name[:100]!r} can't be a model's name.",
            "Use up to 64 letters, digits, dots, dashes and underscores, as in my-model. "
            "A tag may follow, as in my-model:v2.",
        )
    return (namesake.key if namesake else key), namesake


def free_name(catalogue: Catalogue, store: WeightsStore, origin: str, *, pulled: bool) -> str:
    """Make `name:tag` from `[OWNER/]NAME:TAG`, with the owner only if another model has it."""
    place, _, tag = origin.casefold().partition(":")
    words = re.sub(r"[-_.]gguf\Z", "", place).split("/")
    for stem in (words[-1], "-".join(words[-2:])):
        halves = (re.sub(r"[^a-z0-9._-]+", "-", half).lstrip("._-") for half in (stem, tag))
        name = ":".join(half[:64] or "model" for half in halves)
        if any(name in names_of(model) for model in catalogue.models):
            continue
        held = store.imported(name)
        if not held or (held.origin.casefold(), bool(held.revision)) == (origin.casefold(), pulled):
            return name
    raise UsageError(
        f"The name {name} belongs to another model.", f"`veizik remove {name}` frees it."
    )


def as_import(key: str, found: Sequence[Found], origin: str = "", revision: str = "") -> Import:
    model = next(each for each in found if each.original.role == "model")
    originals = tuple(sorted((each.original for each in found), key=lambda o: o.role))
    shape = dict(model.shape)
    if model.header:
        shape["max_position_embeddings"] = model.header.number("context_length")
    return Import(key, model.architecture, shape, originals, origin, revision, model.kind)


def _require_language_model(header: Header, name: object) -> None:
    embeddings = header.tensors.get("token_embd.weight")
    if not embeddings or not embeddings.shape:
        raise InputError(
            f"{name} holds no language model.", "Name a model's file, not an adapter or vocabulary."
        )


def read_gguf(path: Path) -> Found:
    """Read a model or a projector. Any part of a split model stands for them all."""
    return from_headers(read_parts(path))


def from_headers(parts: Mapping[Path, Header]) -> Found:
    """Describe a model or a projector by the header of each of its files."""
    header, files = join_headers(list(parts.values())), tuple(parts)
    role = "projector" if header.architecture == _PROJECTOR_ARCHITECTURE else "model"
    if role == "model":
        _require_language_model(header, files[0])
    for part, own_header in parts.items():
        require_exact_tensors(part, own_header)
    original = PinnedWeights((), header.type, role, header.mtp, path=files[0])
    shape = _shape(header) if role == "model" else {}
    return Found(original, files, header.architecture, shape, header, kind_of(header))


def _shape(header: Header) -> dict[str, Any]:
    return {
        "hidden_size": header.number("embedding_length"),
        "num_hidden_layers": header.number("block_count") - header.number("nextn_predict_layers"),
        "num_attention_heads": header.number("attention.head_count"),
        "vocab_size": header.metadata.get(DOCUMENT_OFFSET)
        or header.tensors["token_embd.weight"].shape[-1],
    }


def _checkpoint(folder: Path) -> Found:
    checkpoint = open_checkpoint(folder)
    original = PinnedWeights((), CHECKPOINT, mtp=checkpoint.has_mtp, path=folder)
    config = checkpoint.config
    shape = {key: config.shape[key] for key in SHAPE_KEYS}
    # It has no header yet, so `show` and `fit` need all that its config.json says.
    shape = shape if config.kind == CHAT else dict(config.shape)
    return Found(original, checkpoint.files, config.architecture, shape, kind=config.kind)


def read_projector(path: Path) -> Found:
    found = read_gguf(path) if path.is_file() else None
    if found is None or found.original.role != "projector":
        raise InputError(f"{path} is not a vision projector.", "Name the model's mmproj file.")
    return found


def require_one_model(found: list[Found], path: object) -> None:
    """Refuse anything but one model, which may come in several types."""
    models = [each for each in found if each.original.role == "model"]
    if not models:
        raise InputError(
            f"{path} holds only a vision projector.",
            "Name the model, and give this file with --projector.",
        )
    shapes = {(each.architecture, each.kind, *map(each.shape.get, SHAPE_KEYS)) for each in models}
    formats = {(each.original.type, each.original.mtp) for each in models}
    if len(shapes) > 1 or len(formats) < len(models):
        listing = "".join(f"\n  {each.original.path}" for each in models[:20])
        raise UsageError(f"{path} holds more than one model:{listing}", "Name one of them.")


def pinned(found: Sequence[Found], digests: DigestCache) -> list[Found]:
    def pin(original: PinnedWeights, file: Path) -> Pin:
        pinned = digests.pin(file)
        if original.type == CHECKPOINT and original.path:  # It may have files in folders.
            return structs.replace(pinned, name=str(file.relative_to(original.path)))
        return pinned

    return [each.with_pins([pin(each.original, file) for file in each.files]) for each in found]
