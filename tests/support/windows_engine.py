"""The pinned engine, cross-compiled with mingw and laid out as llama.cpp's zips for Windows are.

As there, the zip is flat, the DLLs have no `lib` in their names, the CPU's code is a module that is
chosen at run time, and other tools lie beside the server. mingw's runtime takes the place of
Microsoft's.
"""

import hashlib
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

from tests.support.cli import SHARED_CACHE
from tests.support.needs import unavailable
from veizik.vendor.packs import Archive, stages

CC, CXX = (f"x86_64-w64-mingw32-{name}-posix" for name in ("gcc", "g++"))
CPU_MODULE = "ggml-cpu-haswell.dll"
EXTRAS = {"llama-cli.exe": "llama-server.exe", "ggml-rpc.dll": CPU_MODULE}
_RUNTIME = ("libgcc_s_seh-1.dll", "libstdc++-6.dll", "libwinpthread-1.dll")
_FOR_WINDOWS = """
set(BUILD_SHARED_LIBS ON)
set(CMAKE_SHARED_LIBRARY_PREFIX "")
set(GIT_EXE OFF CACHE FILEPATH "")
add_compile_options(-pipe -w)
add_link_options(-s)
"""


class _CrossStage(stages.Stage):
    def recipe_files(self):
        """Return the recipe for Linux with the real ggml, since a DLL can't be linked without."""
        recipe = super().recipe_files()["CMakeLists.txt"]
        recipe, cuts = re.subn(r"(?s)# Empty libraries.*?shlib-undefined\)\n", "", recipe)
        assert cuts == 1
        return {"CMakeLists.txt": recipe, "shared.cmake": _FOR_WINDOWS}


STAGE = _CrossStage(
    "windows",
    "llama.cpp for Windows",
    recipes=("variants.cmake", "core.cmake"),
    target=f"llama-server {CPU_MODULE.removesuffix('.dll')}",
    outputs=("llama-server.exe", "*.dll"),
    options=(
        *("CMAKE_SYSTEM_NAME=Windows", "CMAKE_SYSTEM_PROCESSOR=AMD64"),
        *(f"CMAKE_C_COMPILER={CC}", f"CMAKE_CXX_COMPILER={CXX}"),
        "CMAKE_C_FLAGS=-D_WIN32_WINNT=0x0601",  # This mingw's headers lack a call of Windows 8.
        "CMAKE_CXX_FLAGS=-D_WIN32_WINNT=0x0A00 -Wa,-mbig-obj",
        *("GGML_NATIVE=OFF", "GGML_BACKEND_DL=ON", "GGML_CPU_ALL_VARIANTS=ON"),
        "GGML_OPENMP=OFF",  # mingw's sleeps at every barrier, which LLVM's does not.
    ),
)


def compile_stage(reporter):
    """Compile the engine, if this machine has mingw. `scripts/test` calls this."""
    if shutil.which(CXX):
        stages.build(STAGE, SHARED_CACHE, reporter)


def lay_out(folder):
    """Fill a new folder with what the zip holds, and return it."""
    built = stages.find_cached(STAGE, SHARED_CACHE)
    if not built or not shutil.which(CXX):
        unavailable("The engine for Windows is not compiled; scripts/test does that, with mingw")
    shutil.copytree(built, folder)
    for name in _RUNTIME:
        found = subprocess.check_output([CXX, f"-print-file-name={name}"], text=True).strip()
        subprocess.run(["x86_64-w64-mingw32-strip", "-o", folder / name, found], check=True)
    for name, original in EXTRAS.items():
        shutil.copy(folder / original, folder / name)
    return folder


def zip_of(folder, path=None):
    path = Path(path or f"{folder}.zip")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in sorted(folder.iterdir()):
            archive.write(file, file.name)
    return Archive(path, hashlib.sha256(path.read_bytes()).hexdigest())
