"""What a figure was measured on, so that it means something when it is passed on."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from veizik import __version__
from veizik.engine import host
from veizik.engine.placement import Placement
from veizik.guard import Cleared
from veizik_installer import machine


def conditions(cleared: Cleared, placement: Placement | None) -> dict[str, Any]:
    engine, gpu = cleared.engine, placement.gpu if placement else None
    return {
        "model": cleared.model.key,
        "date": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "device": {
            "cpu": host.cpu_name(),
            "cores": host.default_threads(),
            "gpu": gpu.name if gpu else None,
            "cuda_driver": machine.cuda_driver() if gpu else None,
        },
        "version": __version__,
        "backend": engine.installed.pack.backend,
        "engine_version": engine.installed.pack.version,
        "engine": engine.manifest.engine,
        "engine_sha256": engine.sha256,
    }
