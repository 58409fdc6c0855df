"""Predicts the size of each tensor in a weights file that has not been made or downloaded."""

from math import prod

from gguf.constants import GGML_QUANT_SIZES
from gguf.constants import GGMLQuantizationType as Type
from msgspec.structs import replace

from veizik.model.gguf_header import FILE_TYPES, Header, Tensor

# Rows that are no multiple of 256 values take a format with blocks of 32.
_FOR_SHORT_ROWS = {
    Type.Q2_K: Type.Q4_0,
    Type.Q3_K: Type.Q4_0,
    Type.Q4_K: Type.Q5_0,
    Type.Q5_K: Type.Q5_1,
    Type.Q6_K: Type.Q8_0,
}
_UNQUANTISED = ("norm", "conv1d", "gate_inp", "position_embd", "token_types")
_VALUES = ("attn_v.", "attn_qkv.", "attn_qkv_gate.", "attn_kv_b.")


def requantise(header: Header, kind: str) -> Header:
    """Return the header that llama.cpp would write when quantising to a type such as "q4_k_m"."""
    last = "output.weight" if "output.weight" in header.tensors else "token_embd.weight"
    base = Type.__members__.get(kind.upper()) or Type.__members__.get(kind[:4].upper(), Type.Q4_K)
    finer = _higher_precision(header, kind)
    if "q" in kind and base != Type.Q8_0:
        finer[last] = Type.Q6_K
    tensors = {}
    for name, tensor in header.tensors.items():
        plain = len(tensor.shape) < 2 or any(word in name for word in _UNQUANTISED)
        tensors[name] = _stored(tensor.shape, Type.F32 if plain else finer.get(name, base))
    number = next((number for number, name in FILE_TYPES.items() if name == kind), None)
    return Header({**header.metadata, "general.file_type": number}, tensors)


def scale_to_size(header: Header, size: int) -> Header:
    """Scale the layers so that the tensors add up to `size`, a published file's true size."""
    layers = {name: t for name, t in header.tensors.items() if name.startswith("blk.")}
    rest = sum(t.size for name, t in header.tensors.items() if name not in layers)
    wanted, found = max(0, size - rest), sum(t.size for t in layers.values())
    scaled = {name: replace(t, size=t.size * wanted // found) for name, t in layers.items()}
    first = next(iter(scaled))
    rounding = wanted - sum(t.size for t in scaled.values())
    scaled[first] = replace(scaled[first], size=scaled[first].size + rounding)
    return Header(header.metadata, {**header.tensors, **scaled})


def _higher_precision(header: Header, kind: str) -> dict[str, Type]:
    """Return the tensors to which llama.cpp's mixed types give more precision than the rest."""
    values = [name for name in header.tensors if any(word in name for word in _VALUES)]
    downs = {name: int(name.split(".")[1]) for name in header.tensors if _is_down(name)}
    count = max(downs.values(), default=0) + 1
    if kind == "q3_k_m":
        return {
            **{name: Type.Q4_K for name in header.tensors if "attn_output." in name},
            **{name: Type.Q5_K if at < 2 else Type.Q4_K for at, name in enumerate(values)},
            **{name: Type.Q5_K if at < count // 16 else Type.Q4_K for name, at in downs.items()},
        }
    if kind in ("q4_k_m", "q4_k_xl", "q5_k_m"):
        return {
            **{
                name: Type.Q6_K
                for at, name in enumerate(values)
                if _gets_more_bits(at, len(values))
            },
            **{name: Type.Q6_K for name, at in downs.items() if _gets_more_bits(at, count)},
        }
    return {}


def _is_down(name: str) -> bool:
    return ".ffn_down" in name and name.split(".")[1].isdecimal()


def _gets_more_bits(index: int, count: int) -> bool:
    """Return whether a layer gets more bits: the first and last eighth do, and every third."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _stored(shape: tuple[int, ...], wanted: Type) -> Tensor:
    choices = (wanted, _FOR_SHORT_ROWS.get(wanted, Type.IQ4_NL), Type.F16)
    row = shape[0] if shape else 1
    kind = next(kind for kind in choices if row % GGML_QUANT_SIZES[kind][0] == 0)
    values, size = GGML_QUANT_SIZES[kind]
    return Tensor(shape, int(kind), prod(shape) // values * size)
