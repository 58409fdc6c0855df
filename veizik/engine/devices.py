"""Asks the checked engine which GPUs it can use, since a driver's own list can mislead.

The answer is remembered, but never its free memory. So it is reused only where each GPU's free
memory can be read without the engine: from NVIDIA's driver, or as the host's.
"""

import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from veizik.engine import drivers
from veizik.engine.memory.footprint import MIB
from veizik.engine.memory.machine import Machine, gpu_label
from veizik.engine.memory.plan import GpuChoice
from veizik.guard.engine import CheckedEngine
from veizik.site import Site
from veizik.site.config import Config
from veizik_base.errors import MachineError, VeizikError
from veizik_base.platform import hardware
from veizik_base.platform.accounts import group_ids
from veizik_base.platform.child import Child
from veizik_base.platform.machine import cpu_features, host_name
from veizik_base.records import RecordFormat
from veizik_base.schema import Schema
from veizik_installer import machine
from veizik_installer.backends import (
    CUDA,
    DOZEN,
    DOZEN_OBSTACLE,
    VULKAN,
    Backend,
    find_backend,
    hidden_from_cuda,
    idle_nvidia,
)
from veizik_installer.machine import Gpu

_LOG = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 120  # A machine with many idle cards can take most of a minute to wake them.
# Only the log says what kind of device each is, and --list-devices exits without writing all of it.
# The engine acts on flags in order: the second loads the back ends, and the third writes the log.
_ASKING = ("--verbose", "--override-tensor", "^$=CPU", "--log-colors", "off", "--list-devices")
_LISTED = re.compile(r"  ([A-Za-z]+)(\d+): (.+) \((\d+) MiB, (\d+) MiB free\)")
_VULKAN_DETAIL = re.compile(r"ggml_vulkan: (\d+) = .* \((.*)\) \| uma: (\d)")
_VULKAN_SOFTWARE = "Device type is CPU"
_CUDA_DETAIL = re.compile(r"Device (\d+): .*, compute capability (\d+)\.(\d)")
# A restart changes the first, installing a driver the second, and plugging in a GPU the third.
_SYSTEM_FILES = ("/proc/1", "/etc/ld.so.cache", "/dev/dri")


class _Remembered(Schema, frozen=True):
    key: str  # a digest of everything that could change the engine's answer
    gpus: list[Gpu]


_FORMAT = RecordFormat(_Remembered)


def host_only() -> Machine:
    return Machine(hardware.default_threads(), hardware.available_memory(), cpu_features())


def probe(
    engine: CheckedEngine,
    site: Site | None = None,
    choice: GpuChoice = None,
    config: Config | None = None,
) -> Machine:
    """Describe this machine as the engine sees it. With no `site`, nothing is remembered."""
    config = config or (site.config if site else Config())
    switches = drivers.switches(config.gpu_variables)
    backend = find_backend(engine.installed.pack.backend)
    host = replace(host_only(), backend=backend, configured_gpu=config.gpu)
    if not backend.uses_gpu or host.or_configured(choice) == "none":
        return host
    cards = machine.all_gpus() if backend is CUDA else ()
    visible = machine.visible(cards)
    unusable = {
        card: f"is hidden by {drivers.CUDA_VISIBLE}" for card in cards if card not in visible
    }
    settings = switches | drivers.environment(backend, visible)
    listed = _listed(engine, backend, settings, visible, site) if visible or not cards else []

    requires = engine.manifest.requires
    too_old = machine.driver_obstacle(requires) if cards else ""
    old_driver = f"can't be used by this engine: {too_old}" if too_old else ""
    unusable |= dict.fromkeys(visible[len(listed) :], old_driver or "is not found by the engine")
    hidden = hidden_from_cuda() if backend is VULKAN else set()
    gpus = []
    for position, gpu in enumerate(listed):
        if position < len(visible):
            gpu = _with_driver_facts(gpu, visible[position])
        if gpu.shares_memory:
            total, free = (0, 0) if gpu.software or cards else hardware.gpu_set_aside()
            room = min(gpu.memory_total, host.memory + free)
            gpu = replace(gpu, memory_free=room, set_aside=total, set_aside_free=free)
        gpu = replace(gpu, variables=tuple(switches.items()))
        if old_driver:
            unusable[gpu] = old_driver
        elif gpu.name.startswith(DOZEN):
            unusable[gpu] = DOZEN_OBSTACLE
        elif gpu.name in hidden:
            unusable[gpu] = (
                f"may be a card that {drivers.CUDA_VISIBLE} hides "
                f"(to use it, name it in {drivers.VULKAN_VISIBLE})"
            )
        elif not machine.has_code_for(requires, gpu):
            unusable[gpu] = f"needs code for sm_{gpu.architecture}, which this engine lacks"
        else:
            gpus.append(gpu)
    _LOG.debug("The engine can use %s.", ", ".join(map(gpu_label, gpus)) or "no GPU")
    for gpu, reason in unusable.items():
        _LOG.debug("%s %s.", gpu_label(gpu), reason)
    # Asking NVIDIA's driver takes time, so a start that has a card to run on does not.
    cardless = backend is VULKAN and all(gpu.shares_memory for gpu in gpus)
    idle = idle_nvidia([gpu.name for gpu in gpus]) if cardless else ""
    return replace(host, gpus=gpus, unusable=unusable, idle_card=idle)


def forget(site: Site) -> None:
    """Have the next start ask the engine again."""
    with suppress(OSError):
        _path(site).unlink()


def _with_driver_facts(listed: Gpu, card: Gpu) -> Gpu:
    """Add NVIDIA's number, UUID and fresh figures. It has none for a GPU with no memory."""
    if card.memory_total:
        return replace(card, handle=listed.handle)
    shares = not card.uuid.startswith("MIG-")
    return replace(
        listed, index=card.index, uuid=card.uuid, driver=card.driver, shares_memory=shares
    )


def _listed(
    engine: CheckedEngine,
    backend: Backend,
    settings: Mapping[str, str],
    cards: Sequence[Gpu],
    site: Site | None,
) -> list[Gpu]:
    if site is None:
        return _ask(engine, backend, settings)
    key = _key(engine, settings, cards)
    with suppress(VeizikError):
        if (remembered := _FORMAT.read(_path(site))) and remembered.key == key:
            _LOG.debug("The engine's list of GPUs is remembered in %s.", _path(site))
            return remembered.gpus
    listed = _ask(engine, backend, settings)
    if cards:
        lasting = len(listed) == len(cards) and all(card.memory_total for card in cards)
    else:
        lasting = bool(listed) and all(gpu.shares_memory for gpu in listed)
    if lasting:
        with suppress(MachineError):  # A cache that can't be written only costs time.
            gpus = [replace(gpu, memory_free=0) for gpu in listed]
            _FORMAT.write(_path(site), _Remembered(key, gpus))
    return listed


def _path(site: Site) -> Path:
    return site.cache / "drivers" / "devices.json"


def _key(engine: CheckedEngine, settings: Mapping[str, str], cards: Sequence[Gpu]) -> str:
    changed = []
    for name in (*_SYSTEM_FILES, *":".join(settings.values()).split(":")):
        with suppress(OSError):
            changed.append(Path(name).stat().st_ctime_ns if name.startswith("/") else 0)
    versions = [card.driver for card in cards]
    parts = [engine.sha256, host_name(), group_ids(), settings, versions, changed]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _ask(engine: CheckedEngine, backend: Backend, settings: Mapping[str, str]) -> list[Gpu]:
    """Return the GPUs that the engine lists. Raises MachineError if it crashes or hangs."""
    lines: list[str] = []
    with closing(Child()) as child:
        child.start([str(engine.server), *_ASKING], settings, lines.append)
        if not child.ended.wait(_TIMEOUT_SECONDS) or child.exit_code:
            cause = child.failure("looking for GPUs")
            raise MachineError(cause.message, f"{backend.driver_help} `--gpu none` uses the CPU.")
    _LOG.debug("Asked for its devices, the engine said:\n%s", "\n".join(lines))
    return _read_list(lines, backend)


def _read_list(lines: Sequence[str], backend: Backend) -> list[Gpu]:
    """Read the list of devices, and add what the engine's log says of each."""
    gpus = {}
    for found in filter(None, map(_LISTED.fullmatch, lines)):
        kind, number, name, total, free = found.groups()
        if kind == backend.title:
            memory = int(total) * MIB, int(free) * MIB
            gpus[number] = Gpu(int(number), "", name, "", *memory, handle=f"{kind}{number}")
    number = ""
    for line in lines:
        if (detail := _VULKAN_DETAIL.search(line)) and (number := detail[1]) in gpus:
            gpus[number] = replace(gpus[number], driver=detail[2], shares_memory=detail[3] == "1")
        elif _VULKAN_SOFTWARE in line and number in gpus:
            gpus[number] = replace(gpus[number], software=True, shares_memory=True)
        elif (detail := _CUDA_DETAIL.search(line)) and detail[1] in gpus:
            gpus[detail[1]] = replace(gpus[detail[1]], architecture=detail[2] + detail[3])
    return list(gpus.values())
