"""Describes the machine and engine of a measurement, so that its figures can be compared."""

import time
from typing import Any

from veizik import __version__
from veizik.engine.memory.placement import Placement
from veizik.engine.server import Server, machine_for
from veizik.guard.verify import VerifiedModel
from veizik_base.platform import hardware
from veizik_base.platform.machine import cpu_name
from veizik_base.times import iso_time
from veizik_installer import machine
from veizik_installer.backends import CUDA


def conditions(verified: VerifiedModel, placement: Placement | None) -> dict[str, Any]:
    engine, gpus = verified.engine, placement.gpus if placement else ()
    on_cuda = gpus and engine.installed.pack.backend == CUDA.name
    return {
        "model": verified.model.key,
        "date": iso_time(time.time()),
        "device": {
            "cpu": cpu_name(),
            "cores": hardware.default_threads(),
            "gpu": " and ".join(gpu.name for gpu in gpus) or None,
            "cuda_driver": machine.cuda_driver() if on_cuda else None,
        },
        "version": __version__,
        "backend": engine.installed.pack.backend,
        "engine_version": engine.installed.pack.version,
        "engine": engine.manifest.engine,
        "engine_sha256": engine.sha256,
    }


def gpu_memory_taken(server: Server) -> int:
    """Return by how much the free memory of the server's cards has fallen since its start."""
    before = [gpu for gpu in server.placement.gpus if not gpu.shares_memory]
    if not before:
        return 0
    after = {gpu.identity: gpu for gpu in machine_for(server.verified, server.load_options).gpus}
    return sum(max(0, gpu.memory_free - after.get(gpu.identity, gpu).memory_free) for gpu in before)
