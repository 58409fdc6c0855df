"""Builds the part of an engine's environment with which it finds its GPU driver and its GPUs."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from veizik.site import Site
from veizik_base.errors import UsageError
from veizik_base.platform.libraries import folder_on_path
from veizik_installer.backends import CUDA, VULKAN, Backend
from veizik_installer.machine import Gpu

_LOG = logging.getLogger(__name__)
VULKAN_VISIBLE = "GGML_VK_VISIBLE_DEVICES"
CUDA_VISIBLE = "CUDA_VISIBLE_DEVICES"
# These only choose among the code that a driver or the engine has. None names a file or a device.
_SWITCHES = (
    *("GGML_VK_DISABLE_*", "GGML_VK_FORCE_*", "GGML_VK_ALLOW_*", "GGML_VK_ENABLE_MEMORY_PRIORITY"),
    *("GGML_VK_PREFER_HOST_MEMORY", "GGML_VK_SUBALLOCATION_BLOCK_SIZE"),
    *("GGML_VK_MAX_NODES_PER_SUBMIT", "GGML_VK_SERIALIZE_SUBMISSIONS", "GGML_VK_FA_SPARSE_DISABLE"),
    *("RADV_PERFTEST", "RADV_DEBUG", "ACO_DEBUG", "ANV_DEBUG", "INTEL_DEBUG", "NVK_DEBUG"),
    *("GGML_CUDA_DISABLE_*", "GGML_CUDA_GRAPH_OPT", "GGML_CUDA_PDL", "GGML_CUDA_MMQ_PREC"),
    *("GGML_CUDA_CUBLAS_COMPUTE_TYPE", "CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING"),
    *("CUDA_SCALE_LAUNCH_QUEUES", "NVIDIA_TF32_OVERRIDE"),
)


def switches(variables: Mapping[str, str]) -> dict[str, str]:
    """Return config.toml's `gpu_variables`. Raise UsageError for any that is not a mere switch."""
    for name, value in variables.items():
        if not re.fullmatch("|".join(_SWITCHES).replace("*", "[A-Z0-9_]+"), name):
            raise UsageError(
                f"gpu_variables in config.toml can't set {name[:80]!r}.",
                f"Remove it. The switches are {', '.join(_SWITCHES)}.",
            )
        if not re.fullmatch(r"[A-Za-z0-9_,=+-]{0,1000}", str(value)):
            raise UsageError(
                f"In config.toml, {name} can't be {str(value)[:80]!r}.",
                "Give a number, or words with commas between them.",
            )
    return {name: str(value) for name, value in variables.items()}


def environment(backend: Backend, gpus: Sequence[Gpu] = ()) -> dict[str, str]:
    """Pass on the user's choice of driver and devices. CUDA is shown only `gpus`, if it can be."""
    names = (*backend.driver_variables, *([VULKAN_VISIBLE] if backend is VULKAN else []))
    settings = {name: os.environ[name] for name in names if name in os.environ}
    if folders := _driver_folders(backend):
        # This path is searched before a program's own, so the engine's folder must come first.
        settings["LD_LIBRARY_PATH"] = ":".join(["$ORIGIN", *folders])
    if _by_uuid(backend, gpus):
        settings[CUDA_VISIBLE] = ",".join(gpu.uuid for gpu in gpus)
    for gpu in gpus:
        settings.update(gpu.variables)
    return settings | dict(backend.driver_settings)


def device_names(backend: Backend, gpus: Sequence[Gpu]) -> list[str]:
    """Return what an engine calls these GPUs, when it has the `environment` for them."""
    if _by_uuid(backend, gpus):
        return [f"{backend.title}{position}" for position in range(len(gpus))]
    return [gpu.handle for gpu in gpus]


def caches(site: Site, backend: Backend) -> dict[str, str]:
    """Give the driver lasting folders for the code that it compiles, which can take a minute."""
    settings = {}
    for name in backend.cache_variables:
        folder = Path(os.environ.get(name) or site.cache / "drivers" / backend.name).absolute()
        with suppress(OSError):  # With no cache, a start is only slower.
            folder.mkdir(parents=True, exist_ok=True)
            settings[name] = str(folder)
    return settings


def _by_uuid(backend: Backend, gpus: Sequence[Gpu]) -> bool:
    return backend is CUDA and bool(gpus) and all(gpu.uuid for gpu in gpus)


def _driver_folders(backend: Backend) -> list[str]:
    """Return the folders of LD_LIBRARY_PATH from which the driver would be loaded."""
    found = map(folder_on_path, backend.driver_libraries)
    folders = list(dict.fromkeys(filter(None, found)))
    if folders:
        _LOG.debug("The %s driver is in %s.", backend.title, ", ".join(folders))
    return folders
