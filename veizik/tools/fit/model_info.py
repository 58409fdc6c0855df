"""Reads the model that `fit` is asked about, from a name, a GGUF file or a config.json."""

import json
import os
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

from veizik.engine.memory.formats import requantise, scale_to_size
from veizik.model.catalogue import Catalogue
from veizik.model.choice import choose_to_run, convertible, downloads
from veizik.model.gguf_header import PART_NAME, Header, join_headers, read_model_header
from veizik.model.kinds import kind_of
from veizik.model.lookup import KnownModels
from veizik.model.model import CHECKPOINT, Model, Release, Repository, Variant, with_role
from veizik.model.modes import Mode, mode_for
from veizik.model.scan import scan
from veizik.model.store import WeightsStore
from veizik.site import Site
from veizik.tools.fit.shape import Shape
from veizik_base.errors import InputError, UsageError
from veizik_base.files import read_text
from veizik_base.hints import run
from veizik_base.schema import JsonReader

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
    typed: str, mode: Mode, catalogue: Catalogue, site: Site, *, mode_named: bool
) -> ModelInfo:
    """Look `typed` up as a model's name, then as a path. Start it with `./` to force a path."""
    known = KnownModels(catalogue, site)
    try:
        model = known.find(typed)
    except UsageError:
        if not _looks_like_path(typed):
            raise
        return _from_path(Path(os.path.expanduser(typed)), mode)  # noqa: PTH111 (takes any ~name)
    info = _from_model(model, mode if mode_named else None, known.store)
    if not (adapter := model.adapter):
        return info
    signed = adapter.header and _signed_header(model, adapter)
    added = signed or read_model_header(adapter.paths[0])
    return replace(info, header=join_headers([info.header, added]))


def _signed_header(model: Model, variant: Variant) -> Header:
    return JsonReader(f"The catalogue of {model.key}").parse(variant.header, Header)


def from_header(name: str, header: Header, projector_bytes: int) -> ModelInfo:
    return ModelInfo(name, header, "this file", _parameters(header), projector_bytes)


def _looks_like_path(typed: str) -> bool:
    """Tell a path from a misspelt Hub name, which has a slash too, by its first part."""
    return (
        typed.casefold().endswith((".gguf", ".json"))
        or typed.startswith((".", "~"))
        or Path(typed).anchor != ""
        or os.path.lexists(typed.partition("/")[0])
    )


def _from_model(model: Model, named: Mode | None, store: WeightsStore) -> ModelInfo:
    mode, key = mode_for(named, model.kind), model.key
    choice = choose_to_run(model, store.converted(key), named, users_own=model.imported)
    projector = next((each.size for each in with_role("projector", model.variants)), 0)
    download = next(iter(downloads(model, named)), None)
    if isinstance(model.source, Release) and download:  # Its catalogue has each variant's header.
        variant = choice.original if choice and not named else download
        header, source = _signed_header(model, variant), "the catalogue's file"
        converted = named or variant.type == CHECKPOINT
        if converted and variant.type not in mode.types and convertible(variant):
            header, source = requantise(header, mode.types[0]), "estimated"
        return ModelInfo(model.name, header, source, _parameters(header), projector)
    if isinstance(model.source, Repository) and choice is None:
        raise InputError(
            f"There are no weights for {key} on this machine.", run(store.pull_command(model))
        )
    if model.imported and choice is None:
        raise InputError(
            f"The weights imported as {key} are no longer at {model.variants[0].path}.",
            f"Import them again from their new place: `veizik import {key} PATH`.",
        )
    here = choice and (model.imported or (choice.exact and not choice.convert_to))
    shape = None if model.imported else Shape(model.shape, model.name)
    if choice and here and choice.variant.type != CHECKPOINT:
        header, source = read_model_header(choice.variant.paths[0]), "the file here"
        if choice.convert_to:
            header, source = requantise(header, choice.convert_to), "estimated"
        if shape is None:
            return ModelInfo(model.name, header, source, _parameters(header), projector)
    elif shape and download and download.type in mode.types:
        header = requantise(shape.header(mtp=download.mtp), download.type)
        header, source = scale_to_size(header, download.size), "the catalogue's file"
    else:
        shape = shape or Shape(model.shape, model.name)
        mtp = any(each.type == CHECKPOINT for each in model.variants)
        header, source = requantise(shape.header(mtp=mtp), mode.types[0]), "estimated"
    if model.imported or model.sees:
        projector = projector or shape.vision_parameters * _PROJECTOR_BYTES
    return ModelInfo(model.name, header, source, _all_parameters(shape), projector)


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
    if not any(name.startswith("blk.") and ".lora_" not in name for name in header.tensors):
        raise InputError(
            f"{models[0]} holds no language model's layers.",
            "Name the model's own GGUF file, not a projector, an adapter or a vocabulary.",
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
