"""Counts the memory that loaded models were promised, and decides which must go for another.

Free memory alone would mislead. It counts mapped weights as free, and caches fill only later.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from veizik.engine.memory.placement import Machine, Placement

_T = TypeVar("_T")


@dataclass(frozen=True)
class Promise:
    """The memory of one loaded model."""

    placement: Placement
    taken: int  # the host's bytes that its engine has made unavailable so far

    @property
    def outstanding(self) -> int:
        """The host's bytes that were promised to it, and that the system still counts as free."""
        return max(0, self.placement.host_bytes - self.taken)


def machine_after(machine: Machine, kept: Sequence[Promise], gone: Sequence[Promise]) -> Machine:
    """Return the machine as a new model would find it, once the models in `gone` are unloaded."""
    memory = machine.memory + sum(each.taken for each in gone)
    memory -= sum(each.outstanding for each in kept)
    held, freed = _on_each_gpu(kept), _on_each_gpu(gone)
    # What a GPU gives back goes first to the memory that is set aside for it, then to the host.
    aside = {
        it.index: min(it.set_aside, it.set_aside_free + freed[it.index]) for it in machine.gpus
    }
    shared = (gpu for gpu in machine.gpus if gpu.shares_memory and not gpu.software)
    returned = sum(freed[gpu.index] + gpu.set_aside_free - aside[gpu.index] for gpu in shared)
    memory, gpus = max(0, memory + returned), []
    for gpu in machine.gpus:
        if gpu.shares_memory:  # Its heap may be smaller than the host's memory.
            free = min(memory + aside[gpu.index], max(0, gpu.memory_total - held[gpu.index]))
        else:
            free = min(gpu.memory_total, gpu.memory_free + freed[gpu.index])
        gpus.append(replace(gpu, memory_free=free, set_aside_free=aside[gpu.index]))
    return replace(machine, memory=memory, gpus=gpus)


def _on_each_gpu(promises: Sequence[Promise]) -> Counter[int]:
    """Return the bytes that were planned for these models, by the GPU's number."""
    planned: Counter[int] = Counter()
    for placement in (each.placement for each in promises):
        for gpu, layers in zip(placement.gpus, placement.split, strict=True):
            planned[gpu.index] += placement.gpu_bytes * layers // sum(placement.split)
    return planned


def choose_evictions(candidates: Sequence[_T], enough: Callable[[list[_T]], bool]) -> list[_T]:
    """Return the candidates to unload so that `enough` holds, sparing the later ones first.

    Unloading all of them must be enough.
    """
    chosen = list(candidates)
    for candidate in reversed(candidates):
        others = [each for each in chosen if each is not candidate]
        if enough(others):
            chosen = others
    return chosen
