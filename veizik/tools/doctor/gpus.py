"""Checks that the installed engine can use this machine's GPUs."""

from veizik.engine import devices
from veizik.engine.memory.machine import gpu_label
from veizik.guard.engine import check_engine
from veizik.site import Site
from veizik.tools.doctor.check import Check
from veizik_base.errors import MachineError, VeizikError
from veizik_base.hints import InstallCommand, run
from veizik_base.report import format_size
from veizik_installer.backends import CUDA, VULKAN
from veizik_installer.machine import Gpu
from veizik_manifests.manifest import Requirements


def check_gpus(site: Site) -> Check:
    try:
        engine = check_engine(site)
    except VeizikError:  # The check of the engine reports this.
        return _without_gpu_engine(installed=False)
    try:
        machine = devices.probe(engine)
    except MachineError as error:
        return Check("GPU", "failure", error.message, error.hint)
    backend = machine.backend
    if not backend.uses_gpu:
        return _without_gpu_engine(installed=True)
    if not machine.gpus:
        detail = f"the {backend.title} engine will run on the CPU: {machine.why_no_gpu}"
        return Check("GPU", "warning", detail, backend.driver_help)
    others = [f"{gpu_label(gpu)} {reason}" for gpu, reason in machine.unusable.items()]
    return Check("GPU", "pass", "; ".join([*map(_describe, machine.gpus), *others]))


def _describe(gpu: Gpu) -> str:
    whose = " of the host's memory" if gpu.shares_memory else ""
    return f"{gpu_label(gpu)}, {format_size(gpu.memory_free)}{whose} free"


def _without_gpu_engine(*, installed: bool) -> Check:
    for backend in (VULKAN, CUDA):
        if names := ", ".join(backend.survey(Requirements()).gpus):
            if not installed:
                return Check("GPU", "pass", names)
            detail = f"{names}, which this CPU engine leaves idle"
            option = f"--backend {backend.name}"
            rest = f". Without a vendor, run `veizik quickstart {option}`."
            remedy = run(InstallCommand(f"install {option}"), rest)
            return Check("GPU", "warning", detail, remedy)
    return Check("GPU", "pass", "none answers, so models run on the CPU")
