"""Finds the cores and memory that this process may really use, inside a container too.

`root` is where /proc and /sys are found.
"""

import os
from collections.abc import Iterable
from pathlib import Path

_ROOT = Path("/")
# By cgroup version: the limit, the usage, and the file pages in memory.stat that can be dropped.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.high", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)
_NO_LIMIT = 1 << 60  # Version 1 writes a number near 2**63 where version 2 writes "max".


def default_threads() -> int:
    return usable_cores(os.sched_getaffinity(0), _ROOT)


def usable_processors() -> int:
    return len(os.sched_getaffinity(0))


def physical_cores(cpus: Iterable[int], root: Path = _ROOT) -> int:
    folder = f"{root}/sys/devices/system/cpu"
    return len({_read(f"{folder}/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def usable_cores(cpus: Iterable[int], root: Path) -> int:
    """Count the physical cores among `cpus`, within the container's quota.

    The engine's threads spin while they wait for each other, so one too many costs far more than
    one too few: a fractional quota rounds down, and a core's second hardware thread is left out.
    """
    limits = [physical_cores(cpus, root)]
    for group in _cgroups(root, "cpu"):
        words = _read(f"{group}/cpu.max").split() or [
            _read(f"{group}/cpu.cfs_quota_us"),
            _read(f"{group}/cpu.cfs_period_us"),
        ]
        quota, period = _number(words[0]), _number(words[-1])
        if quota and period:
            limits.append(quota // period)
    return max(1, min(limits))


def available_memory(root: Path = _ROOT) -> int:
    """Return the bytes that can be used without swapping. Cached files count as free."""
    system = _table(_read(f"{root}/proc/meminfo"))
    if "MemAvailable:" in system:
        room = [system["MemAvailable:"] * 1024]
    else:
        room = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, droppable in _MEMORY_FILES:
            limit = _number(_read(f"{group}/{limit_file}"))
            if 0 < limit < _NO_LIMIT:
                stat = _table(_read(f"{group}/memory.stat"))
                cached = sum(stat.get(name, 0) for name in droppable)
                room.append(limit - max(0, _number(_read(f"{group}/{usage_file}")) - cached))
    return max(0, min(room))


def _cgroups(root: Path, controller: str) -> list[str]:
    """Return the folders of this process's cgroup and those above it. Each may set a limit.

    A container may be told its path on the host and yet have its own group mounted as the top
    folder. Then the longer paths don't exist, and the top one holds the limit.
    """
    folders = []
    for line in _read(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = f"{root}/sys/fs/cgroup/{controller if controllers else ''}"
        parts = [part for part in path.split("/") if part]
        folders += ["/".join([mount, *parts[:depth]]) for depth in range(len(parts) + 1)]
    return folders


def _read(path: str, limit: int = 1 << 16) -> str:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (paths cost more than the reads)
            return file.read(limit).decode(errors="replace").strip()
    except OSError:
        return ""


def _number(text: str) -> int:
    """Return 0 for "max", -1 and empty text, which all mean that there is no limit."""
    return int(text) if text.isdecimal() else 0


def _table(text: str) -> dict[str, int]:
    rows = (line.split() for line in text.splitlines())
    return {row[0]: _number(row[1]) for row in rows if len(row) > 1}
