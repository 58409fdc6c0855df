"""Finds which of the shared libraries that a pack needs are missing from this system."""

import logging
import os
import re
import subprocess
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path

_LOG = logging.getLogger(__name__)
# Each library's package on Debian or Ubuntu, and on Fedora.
_PACKAGES = {
    "libgomp.so.1": ("libgomp1", "libgomp"),
    "libssl.so.3": ("libssl3", "openssl-libs"),
    "libcrypto.so.3": ("libssl3", "openssl-libs"),
    "libvulkan.so.1": ("libvulkan1", "vulkan-loader"),
}


def missing(names: Collection[str]) -> list[str]:
    """Return those of `names` that the system lacks. If it can't tell, it returns none."""
    present = _installed() if names else None
    if present is None:
        return []
    # A driver's folder is the one part of this path that the engine is given.
    if folder_on_path("libvulkan.so.1"):
        present |= {"libvulkan.so.1"}
    return sorted(set(names) - present)


def folder_on_path(library: str) -> str:
    """Return the first absolute folder of LD_LIBRARY_PATH that has this library, or ""."""
    path = [name for name in os.environ.get("LD_LIBRARY_PATH", "").split(":") if name[:1] == "/"]
    return next((folder for folder in path if os.access(f"{folder}/{library}", os.R_OK)), "")


def how_to_install(names: Collection[str]) -> str:
    known = [_PACKAGES[name] for name in names if name in _PACKAGES]
    lines = []
    if known:
        debian, fedora = (" ".join(dict.fromkeys(each)) for each in zip(*known, strict=True))
        lines += [
            f"Debian or Ubuntu: sudo apt install {debian}",
            f"Fedora: sudo dnf install {fedora}",
        ]
    if others := [name for name in names if name not in _PACKAGES]:
        lines.append(f"Install your system's package of {', '.join(others)}.")
    return "\n".join(lines)


def _installed() -> frozenset[str] | None:
    return frozenset(_loader_cache()) or None


@cache
def _loader_cache() -> dict[str, str]:
    """Return the path of each 64-bit library in the loader's cache.

    Loading one here would prove nothing: this process also searches LD_LIBRARY_PATH and Python's
    own folders, such as conda's, and the engine does not.
    """
    try:
        listing = subprocess.run(
            ["/sbin/ldconfig", "-p"], capture_output=True, check=True, env={}, timeout=10
        ).stdout
    except (OSError, subprocess.SubprocessError) as cause:
        _LOG.debug("The system's libraries can't be listed: %s.", cause)
        return {}
    found = re.findall(r"^\t(\S+) \(libc6,[^)]*64.* => (.+)", os.fsdecode(listing), re.MULTILINE)
    return dict(reversed(found))  # The loader takes the first of a name.


def glibcxx() -> str:
    """Return the newest GLIBCXX symbol version in the system's C++ library, or "" with none."""
    name, multiarch = "libstdc++.so.6", f"lib/{os.uname().machine}-linux-gnu"
    uncached = (f"/usr/{folder}/{name}" for folder in (multiarch, "lib64", "lib"))
    for path in filter(None, (_loader_cache().get(name), *uncached)):
        with suppress(OSError):
            versions = re.findall(r"GLIBCXX_([0-9.]+[0-9])", Path(path).read_text("latin-1"))
            return max(versions, key=lambda it: [*map(int, it.split("."))], default="")
    return ""
