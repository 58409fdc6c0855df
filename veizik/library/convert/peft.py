"""Converts a PEFT LoRA adapter to GGUF. It refuses whatever the engine would apply differently.

A weight gains `up @ down`. So the layout's order of a weight's rows applies to `up`, and its order
of columns to `down`.
"""

import re
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from math import sqrt
from pathlib import Path
from typing import Annotated, Any

import gguf
import numpy as np
import regex
from msgspec import field

from veizik.library.convert.formats import Floats, decode
from veizik.library.convert.inputs import Number, read_file, read_json, reader_of
from veizik.library.convert.layout import Part, Tensor, model_layout
from veizik.library.convert.metadata import shape_of
from veizik.library.convert.shards import PEFT_CONFIG, PEFT_WEIGHTS, plain_name, read_shard
from veizik.library.convert.writer import read_rows
from veizik.model.gguf_header import Header
from veizik_base.errors import InputError, explaining
from veizik_base.schema import Schema, matching

MERGE = "Merge the adapter into its base model with peft's merge_and_unload, and use the result."
OTHER_BASE = "Give --base the model that the adapter was trained on."
_HALF = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
# These options affect only training, or else show in the tensors. Any other may change the result.
_HARMLESS = frozenset(
    """auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config exclude_modules
    fan_in_fan_out inference_mode layers_pattern layers_to_transform lora_dropout megatron_core
    modules_to_save peft_version qalora_group_size r rank_pattern revision runtime_config
    target_modules task_type
    """.split()  # noqa: SIM905
)
# The others, such as PiSSA, also change the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_PATTERN_SECONDS = 10
_Pattern = Annotated[str, matching("[^{]{0,300}", "a short pattern")]  # A count can fill memory.


class _Config(Schema, frozen=True):
    peft_type: str
    lora_alpha: Number = 8
    use_rslora: bool = False
    alpha_pattern: dict[_Pattern, Number] = field(default_factory=dict)
    init_lora_weights: bool | str = True


def convert_adapter(folder: Path, base: Header, output: Path) -> None:
    """Write the adapter for the base's layout, in 32 bits and with its scales applied."""
    if base.architecture not in ("llama", "qwen35", "qwen35moe"):
        raise InputError(
            f"veizik can't convert an adapter for a {base.architecture[:100]} model.",
            "Make a GGUF file of it with llama.cpp's convert_lora_to_gguf.py, and name that.",
        )
    pairs = dict(_read_pairs(folder, _read_config(folder / PEFT_CONFIG)))
    converted: dict[str, Floats] = {}
    for tensor in model_layout(base.architecture, shape_of(base), 0, ()):
        if any(part.source in pairs and len(part.shape) == 2 for part in tensor.parts):
            down, up = _joined([_arranged(folder, tensor, part, pairs) for part in tensor.parts])
            if tensor.name == "token_embd.weight":  # The engine looks up rows of `down`.
                down = down.T
            converted |= {f"{tensor.name}.lora_a": down, f"{tensor.name}.lora_b": up}
    if pairs:
        raise InputError(
            f"The adapter in {folder} changes {min(pairs)[:200]}, which can't be adapted here.",
            f"{OTHER_BASE} If it is that: {MERGE[0].lower()}{MERGE[1:]}",
        )
    if not converted:
        raise InputError(f"The adapter in {folder} changes nothing.", "Name a trained adapter.")
    with explaining(f"write {output}"), closing(gguf.GGUFWriter(output, base.architecture)) as file:
        file.add_type("adapter")
        file.add_string("adapter.type", "lora")
        file.add_float32("adapter.lora.alpha", 0)  # The engine then applies no scale of its own.
        if template := _chat_template(folder):
            file.add_chat_template(template.encode(errors="replace").decode())
        for name, values in converted.items():
            file.add_tensor(name, np.ascontiguousarray(values))
        file.write_header_to_file()
        file.write_kv_data_to_file()
        file.write_tensors_to_file()


def _chat_template(folder: Path) -> str:
    if (path := folder / "chat_template.jinja").exists():
        return read_file(path)
    path = folder / "tokenizer_config.json"  # where transformers used to keep it
    template = read_json(path, dict[str, Any]).get("chat_template") if path.exists() else None
    return template if isinstance(template, str) else ""


def _read_config(path: Path) -> _Config:
    values = read_json(path, dict[str, Any])
    config = reader_of(path).convert(values, _Config)
    odd = [key for key in values.keys() - _HARMLESS - {*_Config.__struct_fields__} if values[key]]
    odd += [config.peft_type] * (config.peft_type.upper() != "LORA")
    odd += [str(config.init_lora_weights)] * (config.init_lora_weights not in _PLAIN_STARTS)
    if odd:
        raise InputError(f"{path} uses {min(odd)[:100]}, which the engine can't apply.", MERGE)
    return config


def _read_pairs(folder: Path, config: _Config) -> Iterator[tuple[str, tuple[Floats, Floats]]]:
    """Yield each adapted weight's name with its `down` and its scaled `up`."""
    path = folder / PEFT_WEIGHTS
    if not path.exists() and path.with_suffix(".bin").exists():
        raise InputError(f"The adapter in {folder} is a PyTorch pickle.", "Save it as safetensors.")
    halves: dict[str, dict[str, Floats]] = {}
    for name, stored in read_shard(path).items():
        if (
            not (found := _HALF.fullmatch(name[:300]))
            or len(stored.shape) != 2
            or 0 in stored.shape
        ):
            raise InputError(f"{path} has {name[:200]}, which is not a low-rank change.", MERGE)
        rows, width = stored.shape
        halves.setdefault(found[1], {})[found[2]] = decode(read_rows(stored, [range(rows)], width))
    alphas = _alphas(folder, config, halves)
    for module, pair in halves.items():
        if len(pair) != 2 or (rank := len(pair["A"])) != pair["B"].shape[1]:
            reader_of(path).fail(f"the halves of {module} don't match")
        if not all(np.isfinite(half).all() for half in pair.values()):
            reader_of(path).fail(f"{module} has values that are not numbers")
        up = pair["B"] * np.float32(alphas[module] / (sqrt(rank) if config.use_rslora else rank))
        if up.any() and pair["A"].any():  # Training on text leaves a vision tower's at zero.
            yield f"{plain_name(module)}.weight", (pair["A"], up)


def _alphas(folder: Path, config: _Config, modules: Collection[str]) -> dict[str, float]:
    """Give each module the alpha of the first pattern that matches its name, as peft does."""
    alphas = dict.fromkeys(modules, config.lora_alpha)
    deadline = time.monotonic() + _PATTERN_SECONDS
    try:
        for key, alpha in reversed(config.alpha_pattern.items()):
            pattern = regex.compile(rf"(.*\.)?({key})$")
            for module in modules:
                if pattern.match(module, timeout=max(deadline - time.monotonic(), 0)):
                    alphas[module] = alpha
    except (regex.error, RecursionError, TimeoutError) as cause:
        reader_of(folder / PEFT_CONFIG).fail(f"'alpha_pattern' has a wrong pattern ({cause})")
    return alphas


def _arranged(
    folder: Path, tensor: Tensor, part: Part, pairs: dict[str, tuple[Floats, Floats]]
) -> tuple[Floats, Floats]:
    """Take a part's halves out of `pairs`, in the engine's order. One that has none gets rank 0."""
    rows, columns = part.shape[0], part.shape[-1]
    if tensor.name == "token_embd.weight":
        rows, columns = columns, rows
    unchanged = np.zeros((0, columns), np.float32), np.zeros((rows, 0), np.float32)
    down, up = pairs.pop(part.source, unchanged)
    if (len(up), down.shape[1]) != (rows, columns):
        raise InputError(
            f"The adapter in {folder} does not have the shape of the base's {part.source}.",
            OTHER_BASE,
        )
    return down[:, _order(tensor.columns)], up[_order(part.rows)]


def _order(runs: Sequence[range]) -> list[int] | slice:
    return [index for run in runs for index in run] or slice(None)


def _joined(parts: Sequence[tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
    """Make one pair for weights that the engine has as one. Each `up` reads only its own `down`."""
    ups = [up for _, up in parts]
    blocks = [
        [up if up is other else np.zeros((len(up), other.shape[1]), np.float32) for other in ups]
        for up in ups
    ]
    return np.concatenate([down for down, _ in parts]), np.block(blocks)
