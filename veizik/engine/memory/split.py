"""Divides a model's layers among several GPUs, each of which takes a run of them in order."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from veizik.engine.memory.footprint import EngineFlags, gpu_layer_bytes, predict_footprint
from veizik.engine.memory.sizes import ModelSizes

_STEPS = 1 << 24


class Split(NamedTuple):
    layers: tuple[int, ...]  # for each GPU, where the output projection is one
    overhead: int  # the bytes that each GPU with layers needs besides them
    fits: bool


def split_layers(model: ModelSizes, settings: EngineFlags, free: Sequence[int]) -> Split:
    """Fill the same share of each GPU's room, and make that share as small as it can be.

    The engine's own split counts layers, which is wrong when only some keep their experts.
    """
    sizes = gpu_layer_bytes(model, settings)
    overhead = predict_footprint(model, settings).gpu_bytes - sum(sizes)

    def fill(steps: int) -> list[int]:
        counts, placed = [], 0
        for memory in free:
            room, first = (memory - overhead) * steps // _STEPS, placed
            while placed < len(sizes) and room > 0 and sizes[placed] <= room:
                room -= sizes[placed]
                placed += 1
            counts.append(placed - first)
        return counts

    counts = fill(bisect_left(range(_STEPS), True, key=lambda n: sum(fill(n)) == len(sizes)))
    left_over = len(sizes) - sum(counts)
    counts[-1] += left_over
    return Split(tuple(counts), overhead, fits=not left_over)
