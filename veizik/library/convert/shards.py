"""Finds where each tensor is stored in a checkpoint's safetensors files."""

import os
import re
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from veizik.library.convert.inputs import FETCH_AGAIN, check_present, read_json, reader_of
from veizik_base.errors import InputError, reading
from veizik_base.platform.layouts import HERE
from veizik_base.schema import JsonReader, Schema

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_NUMBERED = re.compile(r"(model.*-)\d{5}-of-(\d{5})\.safetensors")
_ITEM_SIZES = {"F32": 4, "F16": 2, "BF16": 2, "I64": 8}
# Old BERT checkpoints store the numbers 0, 1, 2… under this name, as their only integers.
POSITION_IDS = "embeddings.position_ids"
HEADER_LIMIT = 100_000_000  # set by the safetensors format
_MAX_LISTED = 5
_Size = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]


class _Index(Schema, frozen=True):
    weight_map: dict[str, str]


class _Entry(Schema, frozen=True):
    dtype: str
    shape: Annotated[tuple[_Size, ...], Meta(max_length=8)]
    data_offsets: tuple[_Size, _Size]


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    type: str  # "F32", "F16" or "BF16"
    shape: tuple[int, ...]

    @property
    def item_size(self) -> int:
        return _ITEM_SIZES[self.type]


def plain_name(name: str) -> str:
    """Strip the prefixes of a tensor's name that differ between transformers' classes."""
    name = name.replace("language_model.", "")
    return name.removeprefix("model.") if name.startswith(("model.visual.", "model.mtp.")) else name


def find_shards(folder: Path) -> tuple[Path | None, tuple[Path, ...]]:
    """Return the index, if there is one, and the files that hold the weights."""
    if os.path.lexists(folder / _SINGLE):
        return None, (folder / _SINGLE,)
    index = folder / _INDEX if os.path.lexists(folder / _INDEX) else None
    names = _indexed_names(index) if index else _numbered_names(folder)
    if missing := [name for name in names if not (folder / name).is_file()]:
        more = f" and {len(missing) - _MAX_LISTED} more" if len(missing) > _MAX_LISTED else ""
        raise InputError(
            f"The checkpoint in {folder} is missing {len(missing)} of its {len(names)} shards: "
            f"{', '.join(missing[:_MAX_LISTED])}{more}.",
            "Finish the download, then try again.",
        )
    return index, tuple(folder / name for name in names)


def _indexed_names(path: Path) -> list[str]:
    names = sorted(set(read_json(path, _Index).weight_map.values()))
    if not names:
        reader_of(path).fail("it lists no tensors")
    for name in names:
        if HERE.file_name(name) != name or not name.isprintable() or len(name) > 200:
            reader_of(path).fail(f"{name[:100]!r} is not the name of a file beside it")
    return names


def _numbered_names(folder: Path) -> list[str]:
    """Work out the shards' names from their numbering, for a download that has no index."""
    names = sorted(path.name for path in folder.iterdir())
    for name in names:
        if (found := _NUMBERED.fullmatch(name)) and int(found[2]):
            stem, total = found.groups()
            return [f"{stem}{n:05}-of-{total}.safetensors" for n in range(1, int(total) + 1)]
    if any(name.startswith("pytorch_model") for name in names):
        raise InputError(
            f"The weights in {folder} are PyTorch pickles, not safetensors files.",
            "Download the model's safetensors files, or save it again with transformers.",
        )
    raise InputError(
        f"The checkpoint in {folder} has no weights: {_SINGLE} is missing.",
        "Download the whole checkpoint again.",
    )


def read_shard(path: Path) -> dict[str, StoredTensor]:
    check_present(path)
    with reading(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(8), "little")
        if not 2 <= length <= HEADER_LIMIT:
            raise InputError(f"{path} is not a safetensors file.", FETCH_AGAIN)
        text = file.read(length)
    if len(text) < length:
        raise InputError(f"{path} is cut short: it ends inside its header.", FETCH_AGAIN)
    reader = JsonReader(str(path), InputError, FETCH_AGAIN)
    header = reader.parse(text, dict[str, Any])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in reader.convert(header, dict[str, _Entry]).items():
        kind, (start, stop) = entry.dtype, entry.data_offsets
        if kind not in _ITEM_SIZES or (kind == "I64" and not name.endswith(POSITION_IDS)):
            raise InputError(
                f"{path} stores {name[:200]} as {kind[:20]}; "
                "only F32, F16 and BF16 can be converted.",
                "Use the model's original BF16 checkpoint, or a GGUF file.",
            )
        if stop - start != prod(entry.shape) * _ITEM_SIZES[kind]:
            reader.fail(f"the size of {name[:200]} does not match its shape")
        tensors[name] = StoredTensor(path, 8 + length + start, kind, entry.shape)
    # A resumed download can repeat a piece, which shifts every tensor after it.
    end = 8 + length
    for start, count in sorted((t.offset, prod(t.shape) * t.item_size) for t in tensors.values()):
        if start != end:
            reader.fail(f"its tensors {'overlap' if start < end else 'leave a gap'}")
        end += count
    if size < end:
        raise InputError(f"{path} is cut short: it has {size:,} of its {end:,} bytes.", FETCH_AGAIN)
    if size > end:
        reader.fail(f"it has {size - end:,} bytes more than its tensors need")
    return tensors
