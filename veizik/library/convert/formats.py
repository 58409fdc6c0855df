"""Converts between number formats, with the results of `gguf.quants` but several times faster."""

from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

Floats = NDArray[np.float32]
# NumPy has no bfloat16, so those are handled as their bits.
STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_Q8_BLOCK = np.dtype([("scale", "<f2"), ("values", "i1", 32)])
# Adding this and truncating rounds halves away from zero, as C's roundf does.
_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def decode(stored: NDArray[Any]) -> Floats:
    if stored.dtype == STORAGE["BF16"]:
        bits = stored.astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    return stored.astype(np.float32, copy=False)


def encode(values: Floats, kind: Type) -> NDArray[Any]:
    """Convert `values` to `kind`. Raise FloatingPointError for a value that it can't hold."""
    with np.errstate(over="raise"):
        if kind == Type.F16:
            return values.astype("<f2")
        if kind == Type.BF16:
            return _to_bf16(values)
        if kind == Type.Q8_0:
            return _to_q8_0(values)
    return values


def _to_bf16(values: Floats) -> NDArray[np.uint16]:
    bits = values.view(np.uint32)
    to_even = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(values), (bits >> 16) | 0x40, to_even).astype(np.uint16)


def _to_q8_0(values: Floats) -> NDArray[np.void]:
    # Halving five times is much quicker than NumPy's maximum along rows of only 32.
    peaks = np.abs(values).reshape(-1)
    for _ in range(5):
        peaks = np.maximum(peaks[0::2], peaks[1::2])
    if not np.isfinite(peaks).all():
        raise FloatingPointError
    scales = peaks / np.float32(127)
    # A scale too small to invert is zero in 16 bits anyway.
    invertible = scales >= np.finfo(np.float32).tiny
    inverses = np.divide(1, scales, out=np.zeros_like(scales), where=invertible)
    scaled = values.reshape(-1, 32) * inverses[:, None]
    scaled += np.copysign(_UNDER_HALF, scaled)
    blocks = np.empty(len(scales), _Q8_BLOCK)
    blocks["scale"] = scales
    blocks["values"] = scaled.astype(np.int8)
    return blocks
