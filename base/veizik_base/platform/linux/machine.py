"""Names this machine, its processor and its C library."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

CAN_PUBLISH = True
MACHINE_ID_FILES = (Path("/etc/machine-id"), Path("/var/lib/dbus/machine-id"))


def default_home() -> Path | None:
    """Return the folder that stands for an unset VEIZIK_HOME, or None to follow XDG."""
    return None


def require_linux(feature: str) -> None:
    """Raise UsageError on another system."""


def machine_id(files: Iterable[Path] = MACHINE_ID_FILES) -> bytes:
    """Return the machine id, or nothing if it is missing, blank, all zeros or "uninitialized"."""
    for path in files:
        with suppress(OSError, ValueError):
            if len(value := bytes.fromhex(path.read_text("ascii"))) == 16 and any(value):
                return value
    return b""


def boot_id() -> str:
    """Return text that differs for each running kernel, or "" if the system gives none."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return ""


def host_name() -> str:
    return os.uname().nodename


def architecture() -> str:
    return os.uname().machine.lower()


def platform_name() -> str:
    """Return the platform as a pack's name spells it, such as "linux-x86_64"."""
    return f"{sys.platform}-{architecture()}"


def cpu_name() -> str:
    return " ".join(_cpuinfo("model name")) or architecture()


def cpu_features() -> frozenset[str]:
    return frozenset(_cpuinfo("flags", "Features"))


def glibc() -> str:
    """Return the version of glibc, or "" on a system with another C library, such as musl."""
    with suppress(OSError, ValueError):
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc ")
    return ""


def _cpuinfo(*names: str) -> list[str]:
    """Return the words of the first line in /proc/cpuinfo that has one of these names."""
    with suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            name, _, value = line.partition(":")
            if name.strip() in names:
                return value.split()
    return []
