"""Reads the model that `fit` is asked about, from a name, a GGUF file or a config.json."""

import json
import os
from dataclasses import dataclass
from math import prod
from pathlib import Path

from veizik.engine.memory.formats import requantise, scale_to_size
from veizik.library.choice import (
    as_given,
    as_published,
    choose,
    choose_download,
    derivable,
    nearest,
    preference,
)
from veizik.library.library import Entry, find_entry, originals_of
from veizik.library.originals import CHECKPOINT, PinnedWeights
from veizik.library.scan import scan
from veizik.library.store import WeightsStore
from veizik.model.gguf_header import PART_NAME, Header, read_model_header
from veizik.model.kinds import kind_of
from veizik.model.modes import Mode, mode_for
from veizik.site.home import Home
from veizik.tools.fit.shape import Shape
from veizik_base.errors import InputError, UsageError
from veizik_base.fields import Fields
from veizik_base.files import read_text
from veizik_manifests.catalogue import Catalogue, Model

_MAX_CONFIG_BYTES = 16 << 20
_PROJECTOR_BYTES = 2  # for each parameter


@dataclass(frozen=True)
class ModelInfo:
    name: str
    header: Header  # of the file that the mode would run
    source: str  # how its size is known
    parameters: int  # of the whole checkpoint, with any MTP layer and vision tower
    projector_bytes: int = 0


def find_model_info(
    typed: str, mode: Mode, catalogue: Catalogue, home: Home, *, mode_named: bool
) -> ModelInfo:
    """Look `typed` up as a model's name, then as a path. Start it with `./` to force a path."""
    store = WeightsStore(home)
    try:
        entry = find_entry(catalogue, store, typed)
    except UsageError:
        if not _looks_like_path(typed):
            raise
        return _from_path(Path(os.path.expanduser(typed)), mode)  # noqa: PTH111 (takes any ~name)
    return _from_entry(entry, mode, store, mode_named)


def from_header(name: str, header: Header, projector_bytes: int) -> ModelInfo:
    return ModelInfo(name, header, "this file", _parameters(header), projector_bytes)


def _looks_like_path(typed: str) -> bool:
    """Tell a path from a misspelt Hub name, which has a slash too, by its first part."""
    return (
        typed.casefold().endswith((".gguf", ".json"))
        or typed.startswith(("/", ".", "~"))
        or os.path.lexists(typed.partition("/")[0])
    )


def _from_entry(entry: Entry, mode: Mode, store: WeightsStore, mode_named: bool) -> ModelInfo:
    model = entry.model
    mode, originals = mode_for(mode, model.kind), originals_of(entry, store)
    choice = as_given(originals) if entry.imported and not mode_named else None
    choice = choice or choose(mode, originals, store.derived(model.key))
    projector = next((file.size for file in originals if file.role == "projector"), 0)
    if model.packaged and not entry.imported:
        return _from_package(model, originals, mode, mode_named, projector)
    if entry.revision and choice is None:
        raise InputError(
            f"There are no weights for {model.key} on this machine.", f"Run `{entry.pull_command}`."
        )
    if entry.imported and choice is None:
        raise InputError(
            f"The weights imported as {model.key} are no longer at {entry.imported[0].path}.",
            f"Import them again from their new place: `veizik import {model.key} PATH`.",
        )
    header, source = None, "the file here"
    if choice and (entry.imported or (choice.exact and not choice.derive)):
        file = choice.derived.file if choice.derived else choice.original
        if file.type != CHECKPOINT:
            header = read_model_header(file.files[0][0])
            if choice.derive:
                header, source = requantise(header, choice.derive), "estimated"
    if header and entry.imported:
        return ModelInfo(model.name, header, source, _parameters(header), projector)
    shape = Shape(model.shape, model.name)
    listed = [file for file in originals if file.role == "model" and file.type in mode.types]
    if header is None and listed:
        file = min(listed, key=lambda file: preference(mode, file))
        header = scale_to_size(requantise(shape.header(mtp=file.mtp), file.type), file.size)
        source = "the catalogue's file"
    if header is None:
        mtp = any(file.type == CHECKPOINT for file in originals)
        header, source = requantise(shape.header(mtp=mtp), mode.types[0]), "estimated"
    if entry.imported or "--image" in model.options:
        projector = projector or shape.vision_parameters * _PROJECTOR_BYTES
    return ModelInfo(model.name, header, source, _all_parameters(shape), projector)


def _from_package(
    model: Model, originals: list[PinnedWeights], mode: Mode, mode_named: bool, projector: int
) -> ModelInfo:
    """A publisher's own model has the headers of its files in its catalogue."""
    choice = None if mode_named else as_published(mode, originals)
    file = (
        choice.original if choice else (choose_download if mode_named else nearest)(mode, originals)
    )
    listed = model.packaged[originals.index(file) if file else 0]
    header = Header.from_json(Fields.parse(listed.header, f"The catalogue of {model.key}"))
    source = "the catalogue's file"
    if mode_named and file and file.type not in mode.types and derivable(file):
        header, source = requantise(header, mode.types[0]), "estimated"
    return ModelInfo(model.name, header, source, _parameters(header), projector)


def _from_path(path: Path, mode: Mode) -> ModelInfo:
    if path.suffix.casefold() == ".json":
        return _from_config(path, mode)
    files, checkpoints = scan(path)
    projectors = (
        [file for file in files if "mmproj" in file.name.casefold()] if path.is_dir() else []
    )
    first_parts = [
        file for file in files if not PART_NAME.fullmatch(file.name) or "-00001-of" in file.name
    ]
    models = [file for file in first_parts or files if file not in projectors]
    if len(models) + len(checkpoints) != 1:
        names = ", ".join(found.name for found in [*models, *checkpoints][:5])
        raise InputError(
            f"{path} holds more than one model: {names}." if names else f"{path} holds no model.",
            "Name one GGUF file or config.json.",
        )
    if checkpoints:
        return _from_config(checkpoints[0] / "config.json", mode)
    header = read_model_header(models[0])
    if not any(name.startswith("blk.") for name in header.tensors):
        raise InputError(
            f"{models[0]} holds no language model's layers.",
            "Name the model's own GGUF file, not a projector or a vocabulary.",
        )
    projector = projectors[0].stat().st_size if projectors else 0
    return from_header(models[0].name, header, projector)


def _from_config(path: Path, mode: Mode) -> ModelInfo:
    hint = "Name a Hugging Face model's config.json."
    try:
        config = json.loads(read_text(path, "model configuration", _MAX_CONFIG_BYTES))
    except (ValueError, RecursionError) as cause:
        raise InputError(f"{path} is not JSON: {cause}.", hint) from cause
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a JSON object.", hint)
    shape = Shape(config, str(path))
    header = shape.header(mtp=True)
    header = requantise(header, mode_for(mode, kind_of(header)).types[0])
    projector = shape.vision_parameters * _PROJECTOR_BYTES
    return ModelInfo(str(path), header, "estimated", _all_parameters(shape), projector)


def _all_parameters(shape: Shape) -> int:
    return _parameters(shape.header(mtp=True)) + shape.vision_parameters


def _parameters(header: Header) -> int:
    return sum(prod(tensor.shape) for tensor in header.tensors.values())
