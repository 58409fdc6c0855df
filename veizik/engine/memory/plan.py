"""Chooses the engine flags that make a model fit in a given amount of memory. It does no I/O."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from veizik.engine.memory.footprint import (
    CONTEXT_STEP,
    MIB,
    EngineFlags,
    Footprint,
    predict_footprint,
    sequence_bytes,
    total,
)
from veizik.engine.memory.sizes import ModelSizes
from veizik.engine.memory.split import split_layers
from veizik.model.modes import Mode

MAX_CONTEXT = 1 << 24
MAX_SLOTS = 256  # llama.cpp's LLAMA_MAX_SEQ
# The server saves two snapshots near the end of each prompt; two more reach back a turn.
_SNAPSHOTS, _FEWEST_SNAPSHOTS = 4, 2
_LARGEST_PROMPT_CACHE = 2048 * MIB

# One GPU's number, several as in "0,1", "all" or "none". None takes the most suitable one.
GpuChoice = int | str | None


@dataclass(frozen=True)
class LoadOptions:
    """The options with which a model is loaded. None leaves a choice to the plan."""

    context: int  # tokens for each slot
    slots: int = 1
    threads: int | None = None
    gpu: GpuChoice = None
    conversation: bool = False  # keep snapshots and a prompt cache, as chat and serve do
    projector_bytes: int = 0
    micro_batch: int | None = None
    cpu_expert_layers: int | None = None
    repack: bool | None = None  # where the mode allows it
    unified_memory: bool = False  # let CUDA spill into the host's memory
    allow_paging: bool = False  # run even if the weights must be read from disk again and again
    image_pixels: int = 1 << 20  # of the largest picture that the projector will see
    tuned: bool = False  # some of these values are from a stored tuning


class FreeMemory(NamedTuple):
    """The free bytes on the host, and on the GPUs if there are any."""

    host: int
    gpu: int | None = None
    each: tuple[int, ...] = ()  # of every GPU, where there are several
    shared: int = 0  # the part of `gpu` that belongs to GPUs which use the host's memory
    set_aside: int = 0  # the part of `shared` that is not the host's, and that fills first


class Plan(NamedTuple):
    settings: EngineFlags
    footprint: Footprint
    fits: bool


def ideal_settings(
    model: ModelSizes, mode: Mode, load: LoadOptions, *, on_gpu: bool
) -> EngineFlags:
    """Return the settings to use when there is memory to spare."""
    settings = EngineFlags(
        context=load.context,
        slots=load.slots,
        kv_type=mode.kv_type,
        batch=mode.batch,
        micro_batch=load.micro_batch or mode.micro_batch,
        speculate=mode.speculate,
        repack=mode.repack,
        snapshots=_SNAPSHOTS if load.conversation else 0,
        prompt_cache=0,
        projector=load.projector_bytes,
        image_pixels=load.image_pixels,
        gpu_layers=len(model.layers) + 1 if on_gpu else 0,
    )
    if not model.generates:
        # A text must fit in one micro-batch, and nothing is kept from one text to the next.
        whole = max(load.context, mode.micro_batch)
        return settings._replace(micro_batch=whole, snapshots=0, speculate=False)
    if not load.conversation:
        return settings
    wanted = min(_LARGEST_PROMPT_CACHE, (load.slots + 1) * sequence_bytes(model, settings))
    return settings._replace(prompt_cache=-(-wanted // MIB) * MIB)


def plan(model: ModelSizes, mode: Mode, load: LoadOptions, free: FreeMemory) -> Plan:
    """Return the quickest settings that fit, or else the smallest, marked as not fitting."""
    settings = ideal_settings(model, mode, load, on_gpu=free.gpu is not None)
    if free.gpu is not None:
        settings = _share_with_gpu(model, settings, load, free)
    if not settings.gpu_layers:
        wanted = model.gains_from_repacking if load.repack is None else load.repack
        settings = settings._replace(repack=settings.repack and wanted)
    return _trim_for_host(model, settings, load, free)


def _share_with_gpu(
    model: ModelSizes, whole: EngineFlags, load: LoadOptions, free: FreeMemory
) -> EngineFlags:
    """Move work to the CPU until the rest fits: experts first, since a token uses few of them."""
    count = len(model.layers)
    asked = load.cpu_expert_layers if model.has_experts else 0
    moves = range(count + 1) if asked is None else [min(asked, count)]
    steps = [whole._replace(cpu_expert_layers=moved) for moved in moves]
    if load.unified_memory and load.cpu_expert_layers is not None:
        return steps[0]
    steps += [steps[-1]._replace(gpu_layers=kept) for kept in range(count, 1, -1)]

    def fits(settings: EngineFlags) -> bool:
        if free.each:
            return split_layers(model, settings, free.each).fits
        return predict_footprint(model, settings).gpu_bytes <= (free.gpu or 0)

    # The first step is tried alone: the second can be larger, since the GPU then borrows weights.
    found = 0 if fits(steps[0]) else bisect_left(steps, True, lo=1, key=fits)
    return steps[found] if found < len(steps) else whole._replace(gpu_layers=0)


def _trim_for_host(
    model: ModelSizes, wanted: EngineFlags, load: LoadOptions, free: FreeMemory
) -> Plan:
    """Drop the prompt cache, then spare snapshots, then repacking. Paging is the last resort."""
    lean = wanted._replace(prompt_cache=0)
    leaner = lean._replace(snapshots=min(wanted.snapshots, _FEWEST_SNAPSHOTS))
    least = leaner._replace(repack=False)
    for settings in (lean, leaner, least):
        footprint = predict_footprint(model, settings)
        spilled = max(0, footprint.gpu_bytes - (free.gpu or 0))
        shared = max(0, min(footprint.gpu_bytes, free.shared) - free.set_aside)
        spare = free.host - footprint.host_bytes - spilled - shared
        if spare >= 0:
            # The cache gets at most half of what is left, so that it never exhausts the memory.
            if cache := min(wanted.prompt_cache, spare // 2 // MIB * MIB):
                settings = settings._replace(prompt_cache=cache)
                footprint = predict_footprint(model, settings)
            return Plan(settings, footprint, True)
    mapped = total(footprint.host, "weights") - (0 if least.gpu_layers else least.projector)
    return Plan(least, footprint, load.allow_paging and spare + mapped >= 0)


def find_max_context(
    model: ModelSizes, load: LoadOptions, accept: Callable[[LoadOptions], bool]
) -> int:
    """Return the largest context that `accept` takes, up to the model's trained context."""
    limit = min(model.trained_context or MAX_CONTEXT, MAX_CONTEXT)
    steps = _largest_accepted(
        -(-limit // CONTEXT_STEP), lambda n: accept(replace(load, context=n * CONTEXT_STEP))
    )
    return min(limit, steps * CONTEXT_STEP)


def find_max_slots(
    load: LoadOptions, accept: Callable[[LoadOptions], bool], limit: int = MAX_SLOTS
) -> int:
    return _largest_accepted(limit, lambda slots: accept(replace(load, slots=slots)))


def _largest_accepted(limit: int, accept: Callable[[int], bool]) -> int:
    return bisect_left(range(1, limit + 1), True, key=lambda number: not accept(number))
