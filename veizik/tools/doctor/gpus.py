"""Checks that the installed engine can use this machine's GPUs."""

from veizik.engine import devices
from veizik.engine.memory.machine import gpu_label
from veizik.guard.engine import check_engine
from veizik.site import Site
from veizik.tools.doctor.check import Check
from veizik_base.errors import MachineError, UsageError, VeizikError
from veizik_base.hints import Hint
from veizik_base.report import format_size
from veizik_installer.backends import CUDA, VULKAN, how_to_get, idle_nvidia
from veizik_installer.machine import Gpu
from veizik_manifests.manifest import Requirements


def check_gpus(site: Site) -> Check:
    try:
        engine, config = check_engine(site), site.config
    except VeizikError:  # The check of the engine or of the settings reports this.
        return _without_gpu_engine(installed=False)
    try:
        machine = devices.probe(engine, choice="all", config=config)
        machine.choose_gpus(None)
    except (MachineError, UsageError) as error:
        return Check("GPU", "failure", error.message, error.hint)
    backend = machine.backend
    if not backend.uses_gpu:
        return _without_gpu_engine(installed=True)
    idle = idle_nvidia([gpu.name for gpu in machine.gpus]) if backend is VULKAN else ""
    if not machine.gpus:
        detail = f"the {backend.title} engine will run on the CPU: {machine.why_no_gpu}"
        return Check("GPU", "warning", detail, idle or backend.driver_help)
    usable = [_describe(gpu, gpu in machine.on_request) for gpu in machine.gpus]
    others = [f"{gpu_label(gpu)} {reason}" for gpu, reason in machine.unusable.items()]
    return Check("GPU", "warning" if idle else "pass", "; ".join([*usable, *others]), idle)


def _describe(gpu: Gpu, on_request: bool) -> str:
    whose = " of the host's memory" if gpu.shares_memory and not gpu.set_aside else ""
    when = ", used only if --gpu, config.toml or `tune` chooses it" if on_request else ""
    return f"{gpu_label(gpu)}, {format_size(gpu.memory_free)}{whose} free{when}"


def _without_gpu_engine(*, installed: bool) -> Check:
    surveys = {backend.name: backend.survey(Requirements()) for backend in (VULKAN, CUDA)}
    for backend, survey in surveys.items():
        if names := ", ".join(survey.gpus):
            if not installed:
                return Check("GPU", "pass", names)
            detail = f"{names}, which this CPU engine leaves idle"
            return Check("GPU", "warning", detail, Hint("To use it, ", how_to_get(backend)))
    if idle := idle_nvidia():
        return Check("GPU", "warning", "models run on the CPU", idle)
    if names := ", ".join(surveys[VULKAN.name].integrated):
        return Check("GPU", "pass", f"{names} is integrated, so models run on the CPU")
    return Check("GPU", "pass", "none answers, so models run on the CPU")
