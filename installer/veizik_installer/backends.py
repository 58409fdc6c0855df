"""Describes each kind of pack: the driver that it needs, and the GPUs here that it could use.

These answers come from the drivers, and serve to choose a pack. Once one is installed, its own
engine says what it can use.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from veizik_base.errors import UsageError
from veizik_installer import machine
from veizik_manifests.manifest import Requirements

# Vulkan loads every driver that it finds, even if no device is visible, and one may be at fault.
NO_GPUS = {
    "CUDA_VISIBLE_DEVICES": "",
    "VK_DRIVER_FILES": "/nonexistent",
    "VK_ICD_FILENAMES": "/nonexistent",
}


class Survey(NamedTuple):
    """The names of the GPUs that a pack could use here, or else why there are none."""

    gpus: tuple[str, ...] = ()
    obstacle: str = ""


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    title: str  # with a number after it, this also names a device
    rank: int  # where packs of several back ends would run as intended, the highest is chosen
    survey: Callable[[Requirements], Survey] = lambda requires: Survey()
    driver_libraries: tuple[str, ...] = ()
    driver_variables: tuple[str, ...] = ()  # with which a user chooses drivers and devices
    cache_variables: tuple[str, ...] = ()  # each names a folder for the code that a driver compiles
    driver_settings: Mapping[str, str] = field(default_factory=dict)
    driver_help: str = ""

    @property
    def uses_gpu(self) -> bool:
        return bool(self.driver_libraries)


def _survey_cuda(requires: Requirements) -> Survey:
    cards = machine.gpus()
    if not cards:
        return Survey(obstacle=machine.hidden_by("CUDA_VISIBLE_DEVICES") or "no NVIDIA GPU answers")
    if obstacle := machine.driver_obstacle(requires):
        return Survey(obstacle=obstacle)
    if usable := tuple(card.name for card in cards if machine.has_code_for(requires, card)):
        return Survey(usable)
    names = ", ".join(f"{card.name} (sm_{card.architecture})" for card in cards)
    return Survey(obstacle=f"it has no code for {names}")


def hidden_from_cuda() -> set[str]:
    """Return the names of the NVIDIA cards that a Vulkan engine must leave to other users.

    That engine gives no UUID, so cards of one name can't be told apart. Its own variable can.
    """
    if "CUDA_VISIBLE_DEVICES" not in os.environ or "GGML_VK_VISIBLE_DEVICES" in os.environ:
        return set()
    cards = machine.all_gpus()
    return {card.name for card in set(cards) - set(machine.visible(cards))}


def _survey_vulkan(requires: Requirements) -> Survey:
    from veizik_installer import vulkan

    if os.environ.get("GGML_VK_VISIBLE_DEVICES") == "":
        return Survey(obstacle=machine.hidden_by("GGML_VK_VISIBLE_DEVICES"))
    names, hidden = vulkan.gpu_names(), hidden_from_cuda()
    if usable := tuple(name for name in names if name not in hidden):
        return Survey(usable)
    if names:
        return Survey(obstacle="CUDA_VISIBLE_DEVICES may hide every GPU that Vulkan finds")
    return Survey(obstacle="no GPU answers through Vulkan")


CPU = Backend(name="cpu", title="CPU", rank=1)
VULKAN = Backend(
    name="vulkan",
    title="Vulkan",
    rank=2,
    survey=_survey_vulkan,
    driver_libraries=("libvulkan.so.1", "libGLX_nvidia.so.0", "libEGL_nvidia.so.0"),
    driver_variables=(
        *("VK_DRIVER_FILES", "VK_ADD_DRIVER_FILES", "VK_ICD_FILENAMES", "XDG_DATA_DIRS"),
        *("VK_LOADER_DRIVERS_SELECT", "VK_LOADER_DRIVERS_DISABLE"),
    ),
    cache_variables=("MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH"),
    # A layer is code from outside the pack that sees every call, and no driver needs one.
    driver_settings={
        "VK_LOADER_LAYERS_DISABLE": "~all~",
        "__GL_SHADER_DISK_CACHE_SKIP_CLEANUP": "1",
    },
    driver_help="Install the GPU's Vulkan driver (on Debian or Ubuntu, for AMD and Intel: "
    "sudo apt install mesa-vulkan-drivers), and check it with `vulkaninfo --summary`.",
)
CUDA = Backend(
    name="cuda",
    title="CUDA",
    rank=3,
    survey=_survey_cuda,
    driver_libraries=("libcuda.so.1",),
    driver_variables=("CUDA_VISIBLE_DEVICES",),
    cache_variables=("CUDA_CACHE_PATH",),
    # Cards are then numbered as nvidia-smi numbers them. The cache gets the most that CUDA allows.
    driver_settings={"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_CACHE_MAXSIZE": str(4 << 30)},
    driver_help="Check the NVIDIA driver with `nvidia-smi`, and leave any card that is full or "
    "reserved out of CUDA_VISIBLE_DEVICES.",
)
BACKENDS = {backend.name: backend for backend in (CPU, VULKAN, CUDA)}


def find_backend(name: str) -> Backend:
    if name not in BACKENDS:
        raise UsageError(f"There is no back end {name[:40]!r}.", "Choose cpu, vulkan or cuda.")
    return BACKENDS[name]


class Suited(NamedTuple):
    backend: Backend  # Vulkan where it has a real GPU of any make, and otherwise the CPU
    gpus: tuple[str, ...]  # the names of those that it would use
    cuda_gpus: tuple[str, ...]  # the names of those that a CUDA pack would use


def suited_backend(cuda_requires: Requirements) -> Suited:
    """Say which back end suits a machine with no pack, and whether this CUDA pack would run too."""
    gpus = VULKAN.survey(Requirements()).gpus
    cuda_gpus = CUDA.survey(cuda_requires).gpus
    if cuda_gpus and machine.obstacles(cuda_requires):
        cuda_gpus = ()
    return Suited(VULKAN if gpus else CPU, gpus, cuda_gpus)
