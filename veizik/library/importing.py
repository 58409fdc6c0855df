"""Records the digests of a user's own weights, so that each start can check them."""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from veizik.guard.permission import require_allowed
from veizik.library.convert.checkpoint import open_checkpoint
from veizik.library.deletion import Remover
from veizik.library.layout import is_companion, projector_rank
from veizik.library.trial import UnloadableError, require_loadable
from veizik.model.catalogue import NO_IMPORTS, Catalogue
from veizik.model.gguf_header import (
    Header,
    join_headers,
    read_parts,
    require_exact_tensors,
)
from veizik.model.kinds import CHAT, DOCUMENT_OFFSET, kind_of
from veizik.model.lookup import KnownModels, with_namesake
from veizik.model.model import CHECKPOINT, ROLES, SHAPE_KEYS, Import, Local, Model, Variant
from veizik.model.scan import scan
from veizik.model.store import WeightsStore
from veizik.site import Site
from veizik_base import disk
from veizik_base.errors import InputError, NotAllowedError, UsageError
from veizik_base.hints import Hint
from veizik_base.platform.accounts import closed_to_others, make_folder
from veizik_base.report import Reporter
from veizik_base.schema import MODEL_KEY
from veizik_installer.download import LocalFile, download
from veizik_installer.weights.digest_cache import DigestCache
from veizik_manifests.catalogue import File

_PROJECTOR_ARCHITECTURE = "clip"
_NAME = re.compile(rf"{MODEL_KEY.pattern}(:{MODEL_KEY.pattern})?")


class _NoModelError(InputError):
    """A sound GGUF file holds something other than a model or a projector."""


@dataclass(frozen=True)
class Found:
    """Weights that have been read. The variant has no files until they are hashed."""

    variant: Variant
    paths: tuple[Path, ...]
    architecture: str
    shape: dict[str, Any]
    header: Header | None = None  # with the tensors of all parts; None for a checkpoint
    kind: str = CHAT

    def with_files(self, files: Sequence[File]) -> "Found":
        return replace(self, variant=structs.replace(self.variant, files=tuple(files)))


def import_weights(
    known: KnownModels,
    name: str,
    path: Path,
    projector: Path | None,
    reporter: Reporter,
    *,
    copy: bool = False,
) -> Model:
    """Record the weights at `path` under `name`, replacing any earlier import of that name.

    Raise NotAllowedError if the publisher forbids imports.
    """
    require_imports_allowed(known)
    key = check_name(known.catalogue, name)
    found = loadable(known.store.site, read_weights(path, projector, reporter), reporter)
    found = pinned(found, known.store.digest_cache(reporter))
    return record(known, as_model(key, found, Local()), reporter, copy=copy)


def record(known: KnownModels, imported: Model, reporter: Reporter, *, copy: bool) -> Model:
    """Save an import, or a copy of it. Raise NotAllowedError if the policy forbids it.

    Raise InputError if it is for the system install, and other accounts could not read it.
    """
    store, namesake = known.store, known.catalogue.named(imported.key)
    require_allowed(with_namesake(imported, namesake), known.catalogue, store)
    with disk.changing(store.copies_folder, reporter) if copy else nullcontext():
        if copy:
            own = (
                it if it in imported.borrowed else _copy(store, it, reporter)
                for it in imported.variants
            )
            imported = structs.replace(imported, variants=tuple(own))
        for path in (path for each in imported.variants for path in each.paths):
            if store.serves_others and (closed := closed_to_others(path)):
                raise InputError(
                    f"Other accounts can't read {path}, because of the permissions of {closed}.",
                    "Add --copy, or move the weights to a folder such as /srv/models and run "
                    "`chmod -R a+rX` on it.",
                )
        store.save_import(imported)
    Remover(store, reporter=reporter).delete_unused_copies()
    return known.get(imported.key)


def _copy(store: WeightsStore, variant: Variant, reporter: Reporter) -> Variant:
    """Copy a variant's files to a folder that models with the same weights share."""
    if variant.paths[0].is_relative_to(store.records_folder("")):  # a converted adapter
        return variant
    copied = variant.with_first_file(store.copies_folder / variant.sha256 / variant.files[0].name)
    for source, (path, file) in zip(variant.paths, copied.placed, strict=True):
        if not disk.has_digest(path, file.sha256):
            make_folder(path.parent)
            download(LocalFile(source), path, file.size, file.sha256, reporter, "Copying")
    return copied


def loadable(site: Site, found: Sequence[Found], reporter: Reporter) -> list[Found]:
    """Leave out each projector that is not the model's. Raise InputError if that can't load."""
    models = [each for each in found if each.variant.role == "model"]
    ggufs = [each.paths for each in models if each.variant.type != CHECKPOINT]
    for parts in ggufs:
        require_loadable(site, parts)

    def belongs(part: Found) -> bool:
        if part.variant.role != "projector" or not part.header:
            return True
        width = part.header.metadata.get("clip.vision.projection_dim")
        try:
            if ggufs:
                require_loadable(site, ggufs[0], part.paths)
            elif width != models[0].shape["hidden_size"]:
                raise UnloadableError(f"{part.paths[0].name} is another model's projector.")
        except UnloadableError as error:
            reporter.warn(f"{error.message} That projector is left out.")
            return False
        return True

    return list(filter(belongs, found))


def read_weights(
    path: Path, projector: Path | None, reporter: Reporter | None = None
) -> list[Found]:
    """Read the one model at or under `path`, in each of its types, and its projector.

    Raise InputError if a file is damaged, and UsageError if there are several models. With a
    `reporter`, a stray file beside the model, such as an adapter, is left out with a warning.
    """
    files, folders = scan(path)
    models = [file for file in files if not is_companion(file.relative_to(path).as_posix())]
    found: list[Found] = []
    strays: list[_NoModelError] = []
    for file in models or files:
        if not any(file in each.paths for each in found):
            try:
                found.append(read_gguf(file))
            except _NoModelError as stray:
                strays.append(stray)
    found += map(read_checkpoint, folders)
    for each in strays:
        if not (reporter and found):
            raise each
        reporter.warn(f"{each.message} It is left out.")
    if projector:
        found = [each for each in found if each.variant.role == "model"]
        found.append(read_projector(projector))
    require_one_model(found, path)
    projectors = [each for each in found if each.variant.role == "projector"]
    projectors.sort(key=lambda each: projector_rank(each.paths[0].name))  # The first one is used.
    return [each for each in found if each.variant.role == "model"] + projectors


def require_imports_allowed(known: KnownModels) -> None:
    if not known.catalogue.allow_import:
        raise NotAllowedError(NO_IMPORTS, "`veizik models` lists them.")
    known.store.site.policy.require_imports()


def check_name(catalogue: Catalogue, name: str) -> str:
    """Return the key that an import called `name` gets."""
    key = name.strip().casefold()
    if key in catalogue.private_names:
        raise UsageError(
            f"{key} is the name of a private model, so other weights can't have it.",
            f"Choose another name. To get that model, run: veizik pull {shlex.quote(key)}",
        )
    namesake = catalogue.named(key)
    if namesake is None and not _NAME.fullmatch(key):
        raise UsageError(
            f"{name[:100]!r} can't be a model's name.",
            "Use up to 64 letters, digits, dots, dashes and underscores, as in my-model. "
            "A tag may follow, as in my-model:v2.",
        )
    return namesake.key if namesake else key


def free_name(known: KnownModels, source: Import) -> str:
    """Make `name:tag` from `[OWNER/]NAME:TAG`, with the owner only if another model has it."""
    origin = source.origin.casefold()
    place, _, tag = origin.partition(":")
    words = re.sub(r"[-_.]gguf\Z", "", place).split("/")
    for stem in (words[-1], "-".join(words[-2:])):
        halves = (re.sub(r"[^a-z0-9._-]+", "-", half).lstrip("._-") for half in (stem, tag))
        name = ":".join(half[:64] or "model" for half in halves)
        if known.catalogue.named(name):
            continue
        held = known.store.imported(name)
        if not held or (held.origin.casefold(), type(held.source)) == (origin, type(source)):
            return name
    hint = Hint(known.store.command("remove", name), " frees it.")
    raise UsageError(f"The name {name} belongs to another model.", hint)


def as_model(key: str, found: Sequence[Found], source: Import) -> Model:
    model = next(each for each in found if each.variant.role == "model")
    variants = tuple(
        sorted((each.variant for each in found), key=lambda each: ROLES.index(each.role))
    )
    shape = dict(model.shape)
    if model.header:
        shape["max_position_embeddings"] = model.header.number("context_length")
    return Model(
        key,
        key,
        kind=model.kind,
        architecture=model.architecture,
        shape=shape,
        source=source,
        variants=variants,
    )


def _require_language_model(header: Header, name: object) -> None:
    if "adapter.type" in header.metadata:
        raise _NoModelError(f"{name} is a LoRA adapter, not a whole model.", "Add --base MODEL.")
    embeddings = header.tensors.get("token_embd.weight")
    if not embeddings or not embeddings.shape:
        raise _NoModelError(
            f"{name} holds no language model.", "Name a model's file, not a vocabulary."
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
    variant = Variant((), header.type, role, header.mtp, path=files[0])
    shape = _shape(header) if role == "model" else {}
    return Found(variant, files, header.architecture, shape, header, kind_of(header))


def _shape(header: Header) -> dict[str, Any]:
    return {
        "hidden_size": header.number("embedding_length"),
        "num_hidden_layers": header.number("block_count") - header.number("nextn_predict_layers"),
        "num_attention_heads": header.number("attention.head_count"),
        "vocab_size": header.metadata.get(DOCUMENT_OFFSET)
        or header.tensors["token_embd.weight"].shape[-1],
    }


def read_checkpoint(folder: Path) -> Found:
    checkpoint = open_checkpoint(folder)
    variant = Variant((), CHECKPOINT, mtp=checkpoint.has_mtp, path=folder)
    config = checkpoint.config
    shape = {key: config.shape[key] for key in SHAPE_KEYS}
    # It has no header yet, so `show` and `fit` need all that its config.json says.
    shape = shape if config.kind == CHAT else dict(config.shape)
    return Found(variant, checkpoint.files, config.architecture, shape, kind=config.kind)


def read_projector(path: Path) -> Found:
    found = read_gguf(path) if path.is_file() else None
    if found is None or found.variant.role != "projector":
        raise InputError(f"{path} is not a vision projector.", "Name the model's mmproj file.")
    return found


def require_one_model(found: list[Found], path: object) -> None:
    """Refuse anything but one model, which may come in several types."""
    models = [each for each in found if each.variant.role == "model"]
    if not models:
        raise InputError(
            f"{path} holds only a vision projector.",
            "Name the model, and give this file with --projector.",
        )
    shapes = {(each.architecture, each.kind, *map(each.shape.get, SHAPE_KEYS)) for each in models}
    formats = {(each.variant.type, each.variant.mtp) for each in models}
    if len(shapes) > 1 or len(formats) < len(models):
        listing = "".join(f"\n  {each.variant.path}" for each in models[:20])
        raise UsageError(f"{path} holds more than one model:{listing}", "Name one of them.")


def pinned(found: Sequence[Found], digests: DigestCache) -> list[Found]:
    def pin(variant: Variant, path: Path) -> File:
        file = digests.pin(path)
        if variant.type == CHECKPOINT and variant.path:  # It may have files in folders.
            return structs.replace(file, name=path.relative_to(variant.path).as_posix())
        return file

    return [each.with_files([pin(each.variant, path) for path in each.paths]) for each in found]
