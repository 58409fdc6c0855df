"""Estimates whether a model fits a device, its largest context, and its highest speed."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

from veizik.engine.memory.footprint import Part, split_model, total
from veizik.engine.memory.formats import requantise
from veizik.engine.memory.plan import (
    MAX_SLOTS,
    FreeMemory,
    LoadOptions,
    Plan,
    find_max_context,
    find_max_slots,
    ideal_settings,
    plan,
)
from veizik.engine.memory.sizes import ModelSizes, read_sizes
from veizik.model.modes import Mode
from veizik.tools.fit.model_info import ModelInfo
from veizik.tools.fit.other_runtimes import UTILISATION, published_parts

OWN_RUNTIME = "veizik"
MAX_REQUESTS = 1 << 16
_UNLIMITED = 1 << 200


@dataclass(frozen=True)
class Hardware:
    name: str
    memory: int  # free bytes, of one
    bandwidth: float | None  # bytes a second, of one
    is_gpu: bool = True
    count: int = 1
    host_memory: int | None = None  # beside a GPU; unknown for one that is only named
    shares_memory: bool = False  # a GPU that uses the host's memory
    set_aside: int = 0  # the part of its `memory` that is not the host's
    cpu_flags: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Scenario:
    """A model and the way in which it would be run."""

    model_info: ModelInfo
    mode: Mode
    load: LoadOptions  # its slots are the requests at once, over all devices
    runtime: str = OWN_RUNTIME


@dataclass(frozen=True)
class MemoryNeed:
    """The memory that a scenario needs, and whether the device has it."""

    parts: tuple[Part, ...]  # on the device
    required: int
    fits: bool
    host: tuple[Part, ...] = ()  # beside a GPU


class Estimate:
    """The figures for one scenario on one device.

    The model fits only if the device holds all of it. If not, see `offloaded`.
    """

    def __init__(self, scenario: Scenario, device: Hardware) -> None:
        self.scenario, self.device = scenario, device
        self.available = device.memory * device.count
        self.model: ModelSizes = read_sizes(scenario.model_info.header, device.cpu_flags)
        host = _UNLIMITED if device.host_memory is None else device.host_memory
        shared = device.memory * device.shares_memory
        on_gpu = FreeMemory(host, device.memory, shared=shared, set_aside=device.set_aside)
        self._free = on_gpu if device.is_gpu else FreeMemory(device.memory)
        self._own_engine = scenario.runtime == OWN_RUNTIME
        self.need = self._need(scenario.load)

    @cached_property
    def max_context(self) -> int:
        return find_max_context(self.model, self.scenario.load, self._fits)

    @cached_property
    def max_concurrency(self) -> int:
        limit = MAX_SLOTS * self.device.count if self._own_engine else MAX_REQUESTS
        return find_max_slots(self.scenario.load, self._fits, limit)

    @cached_property
    def offloaded(self) -> Plan | None:
        """The plan that moves part of the model to the CPU, if it is too large for the GPU."""
        if self.need.fits or not self._own_engine or not self.device.is_gpu:
            return None
        chosen = self._plan(self.scenario.load, self._free)
        return chosen if chosen.fits else None

    @cached_property
    def bytes_per_token(self) -> int:
        """The bytes of weights that are read to generate one token."""
        header = self.scenario.model_info.header
        model = self.model if self._own_engine else read_sizes(requantise(header, "bf16"))
        settings = ideal_settings(model, self.scenario.mode, self.scenario.load, on_gpu=False)
        share, _ = split_model(model, settings._replace(speculate=False))
        return share.fixed + int(share.experts * model.expert_share)

    @property
    def max_speed(self) -> float | None:
        """The most tokens a second that bandwidth allows one request, without speculation."""
        if not self.model.generates:  # Arithmetic limits it, not bandwidth.
            return None
        if not self.need.fits or not self.device.bandwidth or not self.bytes_per_token:
            return None
        return self.parallel_gpus * self.device.bandwidth / self.bytes_per_token

    @property
    def parallel_gpus(self) -> int:
        """The number of GPUs that work on one token together. Only vLLM uses several."""
        return self.device.count if self.scenario.runtime == "vllm" else 1

    def _fits(self, load: LoadOptions) -> bool:
        return self._need(load).fits

    def _plan(self, load: LoadOptions, free: FreeMemory) -> Plan:
        """Plan for one engine's share of the requests. Each GPU runs an engine of its own."""
        slots = ceil(load.slots / self.device.count)
        share = replace(load, slots=slots, conversation=load.conversation or load.slots > 1)
        return plan(self.model, self.scenario.mode, share, free)

    def _need(self, load: LoadOptions) -> MemoryNeed:
        scenario, count = self.scenario, self.device.count
        if not self._own_engine:
            parameters, kv_type = scenario.model_info.parameters, scenario.mode.kv_type
            parts = published_parts(self.model, parameters, load, kv_type, count)
            required = ceil(total(parts) / UTILISATION[scenario.runtime])
            return MemoryNeed(parts, required, required <= self.available)
        whole = self._free._replace(gpu=_UNLIMITED) if self.device.is_gpu else self._free
        chosen = self._plan(load, whole)
        host, gpu = chosen.footprint
        if not self.device.is_gpu:
            return MemoryNeed(host, total(host), chosen.fits)
        if count > 1:
            gpu, host = _times(count, gpu), _times(count, host)
        return MemoryNeed(gpu, total(gpu), chosen.fits and total(gpu) <= self.available, host)


def _times(count: int, parts: tuple[Part, ...]) -> tuple[Part, ...]:
    return tuple(
        part._replace(size=count * part.size, formula=f"{count} engines × ({part.formula})")
        for part in parts
    )
