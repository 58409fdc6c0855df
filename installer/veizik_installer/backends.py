"""Describes each kind of pack: the driver that it needs, and the GPUs here that it could use.

These answers come from the drivers, and serve to choose a pack. Once one is installed, its own
engine says what it can use.
"""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from veizik_base.errors import UsageError
from veizik_base.hints import Hint, InstallCommand, NotInClient
from veizik_base.platform import hardware
from veizik_installer import machine
from veizik_manifests.manifest import Requirements

# Vulkan loads every driver that it finds, even if no device is visible, and one may be at fault.
NO_GPUS = {
    "CUDA_VISIBLE_DEVICES": "",
    "VK_DRIVER_FILES": "/nonexistent",
    "VK_ICD_FILENAMES": "/nonexistent",
}
DOZEN = "Microsoft Direct3D12"  # how the name of each GPU begins under that driver, on WSL
DOZEN_OBSTACLE = "has only Mesa's Dozen driver, which does not conform to Vulkan"


class Survey(NamedTuple):
    """The names of the GPUs that a pack could use here, or else why there are none."""

    gpus: tuple[str, ...] = ()
    obstacle: str = ""
    integrated: tuple[str, ...] = ()  # those that it would use only if asked to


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
    found, hidden = vulkan.gpus(), hidden_from_cuda()
    usable = [gpu for gpu in found if gpu.name not in hidden and not gpu.name.startswith(DOZEN)]
    if quick := [gpu.name for gpu in usable if not gpu.integrated or hardware.gpu_set_aside()[0]]:
        return Survey(tuple(quick))
    if names := tuple(gpu.name for gpu in usable):
        why = f"the {names[0]} is integrated, and is used only if --gpu or `tune` chooses it"
        return Survey(obstacle=why, integrated=names)
    if any(gpu.name in hidden for gpu in found):
        return Survey(obstacle="CUDA_VISIBLE_DEVICES may hide every GPU that Vulkan finds")
    if found:
        return Survey(obstacle=f"{found[0].name} {DOZEN_OBSTACLE}")
    return Survey(obstacle="no GPU answers through Vulkan")


def how_to_get(backend: str) -> Hint:
    """Return the end of a sentence that says how to change to this back end."""
    option = f"--backend {backend}"
    rest = NotInClient(f" Without a vendor, run `veizik quickstart {option}`.")
    return Hint("run ", InstallCommand(f"install {option}"), ".", rest)


def idle_nvidia(used: Collection[str] = (), way: str = how_to_get("cuda")) -> str:
    """Say how to use an NVIDIA card, if there is one and `used` names none. Otherwise return ""."""
    cards = machine.gpus()
    if any("NVIDIA" in name or name in {card.name for card in cards} for name in used):
        return ""
    if cards:
        return Hint(f"The {cards[0].name} is idle. To use it, ", way)
    if "CUDA_VISIBLE_DEVICES" not in os.environ and hardware.has_nvidia_card():
        return Hint(
            "An NVIDIA card is idle, because no driver answers for it. Install NVIDIA's driver, or "
            "give the container the GPU, until `nvidia-smi` lists it. Then ",
            how_to_get("cuda"),
        )
    return ""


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
    backend: Backend  # Vulkan where it would use a GPU unasked, and otherwise the CPU
    gpus: tuple[str, ...]  # the names of those that it would use
    cuda_gpus: tuple[str, ...]  # the names of those that a CUDA pack would use
    integrated: tuple[str, ...] = ()  # and those that Vulkan would use only if asked to


def suited_backend(cuda_requires: Requirements) -> Suited:
    """Say which back end suits a machine with no pack, and whether this CUDA pack would run too."""
    gpus, _, integrated = VULKAN.survey(Requirements())
    cuda_gpus = CUDA.survey(cuda_requires).gpus
    if cuda_gpus and machine.obstacles(cuda_requires):
        cuda_gpus = ()
    return Suited(VULKAN if gpus else CPU, gpus, cuda_gpus, integrated)
