"""Decides, before each start, how a model is split between this machine's CPU and GPUs."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from veizik.engine.memory.footprint import CONTEXT_STEP, MIB, EngineFlags, total
from veizik.engine.memory.machine import Machine, gpu_label
from veizik.engine.memory.plan import (
    FreeMemory,
    LoadOptions,
    Plan,
    find_max_context,
    find_max_slots,
    plan,
)
from veizik.engine.memory.sizes import ModelSizes, read_sizes
from veizik.engine.memory.split import split_layers
from veizik.model.gguf_header import Header
from veizik.model.kinds import kind_of
from veizik.model.modes import MODES, Mode, mode_for
from veizik_base.errors import MachineError
from veizik_base.hints import Hint, InstallCommand, sentences
from veizik_base.report import format_size, list_values, plural
from veizik_installer.machine import Gpu

_LOG = logging.getLogger(__name__)

__all__ = ["LoadOptions", "Machine", "Placement", "largest_context", "place"]

# A context chosen for the user is allocated at once, so it leaves this share for other programs.
_LEFT_FREE = 0.1
_USEFUL_CONTEXT = 4096


@dataclass(frozen=True)
class Placement:
    """Where a model will run, with the engine flags and the memory that this takes."""

    threads: int
    gpus: tuple[Gpu, ...]  # only those that hold layers
    split: tuple[int, ...]  # the layers of each
    gpu_layers: int
    cpu_expert_layers: int
    micro_batch: int
    repack: bool
    snapshots: int
    prompt_cache_mib: int
    host_bytes: int
    gpu_bytes: int
    devices: tuple[str, ...]  # the names of all that hold layers or experts, the CPU included
    description: str
    notes: tuple[str, ...]

    @property
    def mapped(self) -> bool:
        """Whether the file is mapped. Beside repacked weights, that would keep them twice."""
        return bool(self.gpus) or not self.repack


def place(header: Header, mode: Mode, load: LoadOptions, machine: Machine) -> Placement:
    """Place the model on this machine. Raise MachineError, with advice, if it does not fit."""
    gpus = machine.choose_gpus(load.gpu)
    model, free = read_sizes(header, machine.cpu_flags), machine.free_memory(gpus)
    chosen = _plan(model, mode, load, free)
    each = ", ".join(map(format_size, free.each or (free.gpu or 0,)))
    on_gpus = "" if free.gpu is None else f", and free GPU memory is {each}"
    _LOG.debug("Free memory is %s%s.", format_size(free.host), on_gpus)
    _LOG.debug("The plan is: %s.", list_values(chosen.settings._asdict()))
    if not chosen.fits:
        raise _refusal(header, model, mode, load, free, chosen)
    settings, threads = chosen.settings, load.threads or machine.threads
    layers, gpu_bytes = (settings.gpu_layers,) * len(gpus), chosen.footprint.gpu_bytes
    if free.each and settings.gpu_layers:
        layers, overhead, _ = split_layers(model, settings, free.each)
        gpu_bytes += overhead * (sum(map(bool, layers)) - 1)
    used = {gpu: count for gpu, count in zip(gpus, layers, strict=True) if count}
    on_cpu = ["CPU"] if not used or describe_offload(model, settings) else []
    notes = [
        *_gpu_notes(machine, load, [gpu for gpu in gpus if gpu not in used], bool(used)),
        *_host_notes(chosen, free),
    ]
    return Placement(
        threads=threads,
        gpus=tuple(used),
        split=tuple(used.values()),
        gpu_layers=settings.gpu_layers,
        cpu_expert_layers=settings.cpu_expert_layers,
        micro_batch=settings.micro_batch,
        repack=settings.repack,
        snapshots=settings.snapshots,
        prompt_cache_mib=settings.prompt_cache // MIB,
        host_bytes=chosen.footprint.host_bytes,
        gpu_bytes=gpu_bytes,
        devices=(*(gpu.name for gpu in used), *on_cpu),
        description=_description(model, settings, list(used), threads) + ", tuned" * load.tuned,
        notes=tuple(notes),
    )


def _plan(model: ModelSizes, mode: Mode, load: LoadOptions, free: FreeMemory) -> Plan:
    """Plan for the GPUs. One that uses the host's memory may take more of it than the CPU would."""
    chosen = plan(model, mode, load, free)
    return (
        plan(model, mode, load, FreeMemory(free.host))
        if free.shared and not chosen.fits
        else chosen
    )


def largest_context(header: Header, mode: Mode, load: LoadOptions, machine: Machine) -> int:
    """Return the most tokens for each slot that still run about as quickly as a few would.

    Where nothing fits this is the smallest context, so that `place` explains the refusal.
    """
    model = read_sizes(header, machine.cpu_flags)
    free = machine.free_memory(machine.choose_gpus(load.gpu))
    free = free._replace(host=int(free.host * (1 - _LEFT_FREE)))

    def slowness(load: LoadOptions) -> tuple[bool, ...]:
        chosen = _plan(model, mode, load, free)
        settings = chosen.settings
        return (
            not chosen.fits,
            not settings.gpu_layers,
            settings.gpu_layers <= len(model.layers),
            settings.cpu_expert_layers > 0,
            not settings.repack,
        )

    load = replace(load, allow_paging=False)
    for context in (_USEFUL_CONTEXT, CONTEXT_STEP):
        best = slowness(replace(load, context=context))
        if not best[0]:
            break
    else:
        return CONTEXT_STEP
    context = find_max_context(model, load, lambda larger: slowness(larger) <= best)
    _LOG.debug("The largest context that fits at full speed is %d tokens.", context)
    return context


def describe_offload(model: ModelSizes, settings: EngineFlags) -> str:
    """Describe the layers and experts that are moved to the CPU, or return "" if none are."""
    count = sum(not layer.is_mtp for layer in model.layers)
    left = min(count, len(model.layers) + 1 - settings.gpu_layers)
    experts = min(count, settings.cpu_expert_layers)
    moved = [f"{left} of {count} layers"] if left else []
    if experts > left:
        moved.append("all experts" if experts == count else f"the experts of {experts} layers")
    return f"{' and '.join(moved)} on the CPU" if moved else ""


def _description(
    model: ModelSizes, settings: EngineFlags, gpus: Sequence[Gpu], threads: int
) -> str:
    workers = plural(threads, "thread")
    if not gpus:
        return f"CPU, {workers}"
    moved = describe_offload(model, settings)
    return " and ".join(map(gpu_label, gpus)) + (f", {moved}, {workers}" if moved else "")


def _gpu_notes(
    machine: Machine, load: LoadOptions, idle: Sequence[Gpu], any_used: bool
) -> Iterator[str]:
    choice = machine.or_configured(load.gpu)
    if machine.backend.uses_gpu and not machine.gpus and choice != "none":
        yield f"The model runs on the CPU, because {machine.why_no_gpu}."
    elif choice is None and machine.on_request and not idle and not any_used:
        gpu = machine.on_request[0]
        yield (
            f"The model runs on the CPU, which is often quicker than the integrated "
            f"{gpu_label(gpu)}. `--gpu {gpu.index}` uses that, and `veizik tune` compares the two."
        )
    if machine.idle_card and choice is None:
        yield machine.idle_card
    if idle and any_used:
        yield f"No layers go to {' or '.join(map(gpu_label, idle))}."
    elif idle:
        room = (f"{gpu_label(gpu)} has only {format_size(gpu.memory_free)} free" for gpu in idle)
        yield f"{' and '.join(room)}, so the model runs on the CPU."


def _host_notes(chosen: Plan, free: FreeMemory) -> Iterator[str]:
    if (need := chosen.footprint.host_bytes) > free.host:
        yield (
            f"The model needs {format_size(need)} and {format_size(free.host)} is free, so its "
            "weights will be read from disk as it runs. That is slow."
        )


def _refusal(
    header: Header, model: ModelSizes, mode: Mode, load: LoadOptions, free: FreeMemory, chosen: Plan
) -> MachineError:
    parts = chosen.footprint.host
    weights = total(parts, "weights")
    caches = total(parts, "kv_cache") + total(parts, "linear_state")
    beside = " beside the GPU's" if chosen.settings.gpu_layers else ""
    message = (
        f"The model does not fit: it needs {format_size(total(parts))} of memory{beside}, "
        f"and {format_size(free.host)} is free. Weights take {format_size(weights)}, the cache "
        f"for {load.slots * load.context:,} tokens {format_size(caches)} "
        f"and the rest {format_size(total(parts) - weights - caches)}."
    )

    def fits(smaller: LoadOptions) -> bool:
        return _plan(model, mode, smaller, free).fits

    ways = []
    if context := find_max_context(model, load, fits):
        ways.append(f"--context {context}")
    if slots := find_max_slots(load, fits):
        ways.append(f"--slots {slots}")
    if other := _smaller_mode(header, model, mode, load, free):
        ways.append(other)
    if ways:
        return MachineError(
            message, Hint("It would fit with ", sentences(*ways, separator=" or "), ".")
        )
    return MachineError(message, "Close other programs, or choose a smaller model.")


def _smaller_mode(
    header: Header, model: ModelSizes, mode: Mode, load: LoadOptions, free: FreeMemory
) -> str:
    """Suggest the best mode that would fit, on these weights or on its own, or return ""."""
    from veizik.engine.memory.formats import requantise

    for other in (MODES["balanced"], MODES["low-memory"]):
        other = mode_for(other, kind_of(header))
        if other.name == mode.name and header.type in mode.types:
            continue
        own = read_sizes(requantise(header, other.types[0]))
        # A mode prefers its own weights, so it must fit on those as well.
        if not _plan(own, other, load, free).fits:
            continue
        if _plan(model, other, load, free).fits:
            return f"--mode {other.name}"
        return Hint(
            f"--mode {other.name} on that mode's own {other.types[0]} weights "
            f"(about {format_size(own.weights)}, from ",
            InstallCommand(f"pull MODEL --mode {other.name}"),
            ")",
        )
    return ""
