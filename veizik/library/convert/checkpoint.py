"""Opens a checkpoint folder, and checks that it has exactly the tensors that its model needs."""

import builtins
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from veizik.library.convert import bert
from veizik.library.convert.config import USE_OTHER_CONVERTER, Config
from veizik.library.convert.inputs import check_present, read_json, reader_of
from veizik.library.convert.layout import Tensor, model_layout, projector_layout
from veizik.library.convert.shards import (
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    StoredTensor,
    find_shards,
    plain_name,
    read_shard,
)
from veizik_base.errors import InputError, reading

_NEEDED = ("config.json", "tokenizer.json", "tokenizer_config.json")
_OPTIONAL = ("generation_config.json", "chat_template.jinja", "chat_template.json")
_FOR_VISION = ("preprocessor_config.json", "processor_config.json")
_MIXED_FILES_HINT = "Its files may come from different models. Download the whole checkpoint again."

_T = TypeVar("_T")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    files: tuple[Path, ...]  # all that a conversion reads
    config: Config
    stored: Mapping[str, StoredTensor]
    mtp_layers: int
    model: tuple[Tensor, ...]
    projector: tuple[Tensor, ...]

    @property
    def has_mtp(self) -> bool:
        return self.mtp_layers > 0

    @property
    def has_vision(self) -> bool:
        return bool(self.projector)

    @property
    def type(self) -> str:
        """The type that keeps every weight exactly. Vectors are always written in 32 bits."""
        matrices = (tensor for tensor in self.model if len(tensor.shape) > 1 and not tensor.precise)
        kinds = {self.stored[part.source].type for tensor in matrices for part in tensor.parts}
        return kinds.pop().lower() if len(kinds) == 1 else "f32"

    def file(self, name: str) -> Path | None:
        """Return a file's path if it is in `files`. One that appeared later was never checked."""
        return self.folder / name if self.folder / name in self.files else None

    def json(self, name: str, kind: builtins.type[_T]) -> _T:
        """Parse one of `files`. An absent file reads as an empty object."""
        path = self.file(name)
        return read_json(path, kind) if path else kind()


def open_checkpoint(folder: Path) -> Checkpoint:
    """Read config.json and the shards' headers. Raise InputError for any fault."""
    with reading(folder):
        return _open(folder)


def _open(folder: Path) -> Checkpoint:
    _check_folder(folder)
    path = folder / "config.json"
    config = Config.read(read_json(path, dict[str, Any]), reader_of(path))
    index, shards = find_shards(folder)
    stored = _read_shards(shards)
    # The tensors decide, because fine-tuning tools drop these parts but keep them in config.json.
    mtp_layers = next(n for n in count() if f"mtp.layers.{n}.input_layernorm.weight" not in stored)
    if config.architecture in ("llama", "bert"):
        mtp_layers = 0
    has_vision = "vision" in config.shape and any(name.startswith("visual.") for name in stored)
    if config.architecture == "bert":
        config, extra = bert.read_pipeline(folder, config)
        stored = bert.used_tensors(config, stored)
        layout = bert.layout(config)
    else:
        optional = (*_OPTIONAL, *_FOR_VISION) if has_vision else _OPTIONAL
        extra = [name for name in optional if os.path.lexists(folder / name)]
        layout = model_layout(config.architecture, config.shape, mtp_layers, stored)
    model = _match(folder, layout, stored)
    projector = (
        _match(folder, projector_layout(config.shape["vision"]), stored) if has_vision else ()
    )
    _refuse_unused(folder, (*model, *projector), stored)

    names = [*_NEEDED, *extra]
    for name in names:
        check_present(folder / name)
    files = [*(folder / name for name in names), *shards, *([index] if index else [])]
    return Checkpoint(
        folder=folder,
        files=tuple(sorted(files)),
        config=config,
        stored=stored,
        mtp_layers=mtp_layers,
        model=model,
        projector=projector,
    )


def _check_folder(folder: Path) -> None:
    name_one = "Name the folder that holds config.json and the safetensors files."
    if not folder.is_dir():
        fault = "is not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {fault}.", name_one)
    whole = os.path.lexists(folder / "config.json")
    adapter = (PEFT_WEIGHTS, "adapter_model.bin") if whole else (PEFT_CONFIG, PEFT_WEIGHTS)
    if any(os.path.lexists(folder / name) for name in adapter):
        raise InputError(
            f"{folder} holds a LoRA adapter{' beside a model' * whole}.",
            "To use the adapter, add --base MODEL to `veizik import` or `veizik publish model add`."
            + " To use the model alone, move the adapter's files out." * whole,
        )
    if whole:
        return
    if inner := next(folder.glob("snapshots/*/config.json"), None):
        name_one = f"Name one snapshot, such as {inner.parent}."
    raise InputError(f"{folder} is not a checkpoint: it has no config.json.", name_one)


def _read_shards(shards: Iterable[Path]) -> dict[str, StoredTensor]:
    stored: dict[str, StoredTensor] = {}
    for shard in shards:
        for name, tensor in read_shard(shard).items():
            plain = plain_name(name)
            if plain in stored:
                raise InputError(
                    f"{name[:200]} is in both {stored[plain].path} and {shard}.", _MIXED_FILES_HINT
                )
            stored[plain] = tensor
    return stored


def _match(
    folder: Path, layout: Iterable[Tensor], stored: Mapping[str, StoredTensor]
) -> tuple[Tensor, ...]:
    tensors = []
    for tensor in layout:
        for part in tensor.parts:
            found = stored.get(part.source)
            if found is None:
                raise InputError(
                    f"The checkpoint in {folder} is missing the tensor {part.source}.",
                    _MIXED_FILES_HINT,
                )
            if found.shape != part.shape:
                raise InputError(
                    f"{part.source} has the shape {list(found.shape)} in {found.path}, "
                    f"but config.json implies {list(part.shape)}.",
                    _MIXED_FILES_HINT,
                )
        tensors.append(tensor)
    return tuple(tensors)


def _refuse_unused(
    folder: Path, tensors: Iterable[Tensor], stored: Mapping[str, StoredTensor]
) -> None:
    """Raise InputError for a tensor that is not used: without it, the model would run wrongly."""
    used = {part.source for tensor in tensors for part in tensor.parts}
    # Old checkpoints keep their rotation tables, which the engine works out for itself.
    unused = sorted(name for name in stored.keys() - used if not name.endswith(".inv_freq"))
    if unused:
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise InputError(
            f"The checkpoint in {folder} has tensors that its architecture has no place for: "
            f"{unused[0][:200]}{more}.",
            USE_OTHER_CONVERTER,
        )
