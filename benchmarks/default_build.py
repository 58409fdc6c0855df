"""Builds the engine to compare with: the pinned source, with its own CMake defaults.

Run it once before the comparisons; it takes about 11 minutes on two cores.
"""

import os
import subprocess
from pathlib import Path

from veizik.site import Site
from veizik.vendor.packs import fetch
from veizik_base.report import SILENT

CACHE = Site.locate().cache
BINARIES = CACHE / "benchmarks" / "default-build" / "bin"


def build() -> Path:
    if not (BINARIES / "llama-server").exists():
        source = fetch.source_folder(CACHE, SILENT) / "vendor" / "llama.cpp"
        cmake, ninja = fetch.cmake(CACHE, SILENT), fetch.ninja(CACHE, SILENT)
        # These only keep the build offline.
        offline = ("-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_BUILD_UI=OFF")
        folders = ("-S", str(source), "-B", str(BINARIES.parent))
        generator = ("-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={ninja}")
        subprocess.run([cmake, *generator, *folders, *offline], check=True)
        jobs = str(len(os.sched_getaffinity(0)))
        subprocess.run([ninja, "-C", BINARIES.parent, "-j", jobs, "llama-server"], check=True)
    return BINARIES


if __name__ == "__main__":
    print(build())
