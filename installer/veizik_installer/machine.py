"""Finds this machine's CPU, C libraries and NVIDIA GPUs, and checks a pack's needs against them."""

import itertools
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType

from veizik_base.platform import libraries
from veizik_base.platform.libraries import glibcxx
from veizik_base.platform.machine import cpu_features, glibc
from veizik_manifests.manifest import NEWEST_INTERFACE, Requirements

_LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gpu:
    index: int  # the number that the user gives to --gpu
    uuid: str  # "" where the driver gives none
    name: str
    architecture: str  # compute capability 8.6 is "86"; "" where that does not apply
    memory_total: int
    memory_free: int
    shares_memory: bool = False  # it uses the host's memory
    software: bool = False  # a driver that imitates a GPU on the CPU
    driver: str = ""
    handle: str = ""  # what an engine calls it
    set_aside: int = 0  # bytes that firmware keeps for it, beside those that it shares
    set_aside_free: int = 0
    variables: tuple[tuple[str, str], ...] = ()  # the user's switches for its driver

    @property
    def identity(self) -> str:
        return self.uuid or f"{self.index} {self.name}"


def gpus() -> tuple[Gpu, ...]:
    """Return the NVIDIA GPUs that this process may use. With no driver there are none."""
    return visible(all_gpus())


def all_gpus() -> tuple[Gpu, ...]:
    """Return the NVIDIA GPUs and MIG slices that answer."""
    found: list[Gpu] = []
    with _driver() as nvml:
        if nvml:
            count = nvml.nvmlDeviceGetCount()
            spare_numbers = itertools.count(count)
            for index in range(count):
                with suppress(nvml.NVMLError):
                    found += _describe(nvml, index, spare_numbers)
    return tuple(found)


def visible(cards: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    """Apply CUDA_VISIBLE_DEVICES: numbers or beginnings of UUIDs, up to the first wrong one."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return cards
    found: list[Gpu] = []
    for word in map(str.strip, listed.split(",")):
        matches = [card for card in cards if word == str(card.index) or card.uuid.startswith(word)]
        if not word or len(matches) != 1 or matches[0] in found:
            break
        found += matches
    return tuple(found)


def hidden_by(variable: str) -> str:
    """Return a reason for finding no GPU if this variable is set, and otherwise ""."""
    value = os.environ.get(variable)
    return "" if value is None else f"no GPU answers with {variable}={value[:80]!r}"


def cuda_driver() -> str:
    """Return the driver's newest CUDA version, such as "13.0", or "" with no driver."""
    with _driver() as nvml:
        if nvml:
            version = nvml.nvmlSystemGetCudaDriverVersion()
            return f"{version // 1000}.{version % 1000 // 10}"
    return ""


def obstacles(requires: Requirements) -> list[str]:
    """Return the reasons why a pack can't run here at all."""
    if requires.engine_interface > NEWEST_INTERFACE:
        return [f"it needs a newer veizik, for its engine interface {requires.engine_interface}"]
    found = []
    if missing := sorted(set(requires.cpu_features) - cpu_features()):
        found.append(f"it needs a CPU with {', '.join(missing)}")
    for name, needed, probe in (
        ("glibc", requires.glibc, glibc),
        ("a libstdc++ with GLIBCXX", requires.glibcxx, glibcxx),
    ):
        if needed and version_key(present := probe()) < version_key(needed):
            found.append(f"it needs {name} {needed}, and this machine has {present or 'none'}")
    if missing := libraries.missing(requires.libraries):
        found.append(f"it needs {' and '.join(missing)}, which this machine lacks")
    return found


def driver_obstacle(requires: Requirements) -> str:
    """Return why the NVIDIA driver is too old for a pack, or "" if it is not, or does not say."""
    driver = cuda_driver()
    if driver and version_key(driver) < version_key(requires.cuda_driver):
        return f"it needs a driver for CUDA {requires.cuda_driver}, and this one supports {driver}"
    return ""


def has_code_for(requires: Requirements, gpu: Gpu) -> bool:
    """Return True if the pack has code that this GPU can run, or if the GPU does not say.

    Machine code also runs on later cards of its generation, and PTX, written as in "75-virtual",
    on every later card. Neither does if its architecture ends in "a".
    """
    if not requires.gpu_architectures or not gpu.architecture:
        return True
    card = int(gpu.architecture)
    for architecture in requires.gpu_architectures:
        if found := re.match(r"([0-9]{1,4})(a?)(-virtual)?", architecture):
            built = int(found[1])
            carries_over = not found[2] and (found[3] or built // 10 == card // 10)
            if built == card or (carries_over and built < card):
                return True
    return False


def version_key(version: str) -> tuple[int, ...]:
    """Return the numbers in a version, by which versions sort."""
    return tuple(int(part) for part in re.findall(r"[0-9]{1,9}", version))


@contextmanager
def _driver() -> Iterator[ModuleType | None]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        _LOG.debug("No NVIDIA driver answers: %s.", error)
        yield None
        return
    with suppress(pynvml.NVMLError):
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()


def _describe(nvml: ModuleType, index: int, spare_numbers: Iterator[int]) -> list[Gpu]:
    """Describe a card, or its MIG slices. The first slice takes the card's number."""
    card = nvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(card)
    driver = ""
    with suppress(nvml.NVMLError):
        driver = nvml.nvmlSystemGetDriverVersion()
    numbers = itertools.chain([index], spare_numbers)
    found = []
    for device in _slices(nvml, card) or [card]:
        # A GPU that shares the host's memory gives no figures.
        total = free = 0
        with suppress(nvml.NVMLError):
            memory = nvml.nvmlDeviceGetMemoryInfo(device)
            total, free = memory.total, memory.free
        uuid, name = nvml.nvmlDeviceGetUUID(device), nvml.nvmlDeviceGetName(device)
        found.append(Gpu(next(numbers), uuid, name, f"{major}{minor}", total, free, driver=driver))
    return found


def _slices(nvml: ModuleType, card: object) -> list[object]:
    """Return the card's MIG slices. A container may use its own slice, but not the whole card."""
    found = []
    with suppress(nvml.NVMLError):
        for number in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with suppress(nvml.NVMLError):
                found.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, number))
    return found
