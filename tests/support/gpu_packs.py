"""Real packs that load their back ends at run time, and Mesa's software Vulkan driver."""

import os
import platform
from pathlib import Path

from msgspec.structs import replace

from tests.support.cli import SHARED_CACHE
from tests.support.needs import unavailable
from veizik.vendor import quickstart
from veizik.vendor.packs import build_pack, stages, vulkan
from veizik_base.errors import MachineError
from veizik_installer.publish import Publisher

# The oldest CPU and a common one. Compiling every variant would take ten minutes more.
VARIANTS = {"x86_64": ("x64", "haswell"), "aarch64": ("armv8.0_1", "armv8.2_2")}[platform.machine()]


def compile_stages(reporter):
    """Compile what the tests need, if this machine has the tools. `scripts/test` calls this."""
    stages.build(stages.cpu(True, VARIANTS), SHARED_CACHE, reporter)
    try:
        tools = vulkan.require_tools()
    except MachineError as error:
        reporter.note(f"{error.message} Its tests will be skipped.")
    else:
        stages.build(vulkan.stage(tools), SHARED_CACHE, reporter)


def require_compiled(backend):
    """Skip unless the stages are cached, so that no test's time limit includes a compile."""
    needed = [stages.cpu(True, VARIANTS)]
    if backend == "vulkan":
        try:
            needed.append(vulkan.stage(vulkan.require_tools()))
        except MachineError as error:
            unavailable(error.message)
    if not all(stages.find_cached(stage, SHARED_CACHE) for stage in needed):
        unavailable(f"The {backend} pack is not compiled yet; scripts/test compiles it")


def software_driver():
    """Return the file that describes lavapipe to the Vulkan loader."""
    for prefix in filter(None, (os.environ.get("VULKAN_SDK"), "/usr/local", "/usr")):
        for path in Path(prefix, "share/vulkan/icd.d").glob("lvp_icd*.json"):
            return path
    return unavailable("Mesa's software Vulkan driver, lavapipe, is not installed")


def install_pack(user, backend, sign):
    """Have `sign(publisher, pack)` make a pack with the user's own publisher, and install it."""
    publisher = Publisher(user.home.embedded / "publisher")
    pack = replace(quickstart.pack_for(backend), version="9.0.0")
    sign(publisher, pack)
    publisher.release(user.home.embedded / "release")
    user("install", "--backend", backend, "--version", pack.version)
    return user


def with_compiled_pack(world, folder, backend):
    require_compiled(backend)

    def sign(publisher, pack):
        build_pack(publisher, world.cache, pack, cpu_variants=VARIANTS, catalogue=world.catalogue)

    return install_pack(world.new_user(folder), backend, sign)
