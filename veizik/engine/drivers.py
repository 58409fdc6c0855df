"""Builds the part of an engine's environment with which it finds its GPU driver and its GPUs."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from veizik.site import Site
from veizik_base.platform.libraries import folder_on_path
from veizik_installer.backends import CUDA, VULKAN, Backend
from veizik_installer.machine import Gpu

_LOG = logging.getLogger(__name__)
VULKAN_VISIBLE = "GGML_VK_VISIBLE_DEVICES"
CUDA_VISIBLE = "CUDA_VISIBLE_DEVICES"


def environment(backend: Backend, gpus: Sequence[Gpu] = ()) -> dict[str, str]:
    """Pass on the user's choice of driver and devices. CUDA is shown only `gpus`, if it can be."""
    names = (*backend.driver_variables, *([VULKAN_VISIBLE] if backend is VULKAN else []))
    settings = {name: os.environ[name] for name in names if name in os.environ}
    if folders := _driver_folders(backend):
        # This path is searched before a program's own, so the engine's folder must come first.
        settings["LD_LIBRARY_PATH"] = ":".join(["$ORIGIN", *folders])
    if _by_uuid(backend, gpus):
        settings[CUDA_VISIBLE] = ",".join(gpu.uuid for gpu in gpus)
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
