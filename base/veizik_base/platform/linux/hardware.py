"""Finds the cores and memory that this process may really use, inside a container too.

`root` is where /proc and /sys are found.
"""

import os
from collections.abc import Collection, Iterable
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
_SHARES_A_CORE, _FEWEST_SHARES = 1024, 2  # Kubernetes gives the fewest to a pod with no request.
_DESKTOP_BYTES = 4 << 30  # Firmware sets up to this much aside for any integrated GPU.


def default_threads() -> int:
    return usable_cores(os.sched_getaffinity(0), _ROOT)


def usable_processors() -> int:
    return len(os.sched_getaffinity(0))


def performance_cpus(cpus: Collection[int], root: Path = _ROOT) -> set[int]:
    """Leave out efficiency cores, for which the engine's other threads would wait at every step."""
    if intel := _read(f"{root}/sys/devices/cpu_core/cpus"):
        ends = [part.split("-") for part in intel.split(",")]
        quick = {cpu for end in ends for cpu in range(_number(end[0]), _number(end[-1]) + 1)}
        return quick.intersection(cpus) or set(cpus)
    folder = f"{root}/sys/devices/system/cpu"
    capacity = {cpu: _number(_read(f"{folder}/cpu{cpu}/cpu_capacity")) for cpu in cpus}
    most = max(capacity.values())
    return {cpu for cpu in cpus if 2 * capacity[cpu] >= most}  # Arm's little cores have under half.


def cores(cpus: Iterable[int], root: Path = _ROOT) -> list[list[int]]:
    """Group `cpus` by the physical core that they share."""
    found: dict[object, list[int]] = {}
    for cpu in sorted(cpus):
        siblings = _read(f"{root}/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        found.setdefault(siblings or cpu, []).append(cpu)
    return list(found.values())


def usable_cores(cpus: Collection[int], root: Path) -> int:
    """Count the performance cores among `cpus`, within the container's quota or else its request.

    The engine's threads spin while they wait for each other, so one too many costs far more than
    one too few: a fractional quota rounds down, and a core's second hardware thread is left out.
    """
    limits, groups = [], _cgroups(root, "cpu")
    for group in groups:
        words = _read(f"{group}/cpu.max").split() or [
            _read(f"{group}/cpu.cfs_quota_us"),
            _read(f"{group}/cpu.cfs_period_us"),
        ]
        quota, period = _number(words[0]), _number(words[-1])
        if quota and period:
            limits.append(quota // period)
    limits = limits or _pod_request(groups)
    return max(1, min([len(cores(performance_cpus(cpus, root), root)), *limits]))


def _pod_request(groups: list[str]) -> list[int]:
    """Return the cores that a Kubernetes container requested, if any. That sets only a weight.

    Newer runtimes give a request more weight, so there the answer is up to three times too high.
    """
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return []
    for group in reversed(groups):
        shares = _number(_read(f"{group}/cpu.shares"))
        if weight := _number(_read(f"{group}/cpu.weight")):  # It maps 2..262,144 to 1..10,000.
            shares = _FEWEST_SHARES + (weight - 1) * 262_142 // 9_999
        if shares:
            return [round(shares / _SHARES_A_CORE)] if shares > _FEWEST_SHARES else []
    return []


def gpu_set_aside(root: Path = _ROOT) -> tuple[int, int]:
    """Return the total and free bytes that firmware keeps from the system for an integrated GPU.

    Both are 0 unless that is more than a desktop needs, as on AMD's Strix Halo.
    """
    for path in root.glob("sys/class/drm/card*/device/mem_info_vram_total"):
        # amdgpu has these files only for a card, which has memory chips to report on.
        card = any(
            path.with_name(it).exists() for it in ("mem_busy_percent", "mem_info_vram_vendor")
        )
        if not card and (total := _number(_read(str(path)))) > _DESKTOP_BYTES:
            return total, max(0, total - _number(_read(f"{path.parent}/mem_info_vram_used")))
    return 0, 0


def has_nvidia_card(root: Path = _ROOT) -> bool:
    """Return whether the PCI bus has an NVIDIA display controller, with or without a driver."""
    return any(
        _read(f"{device}/vendor") == "0x10de" and _read(f"{device}/class").startswith("0x03")
        for device in root.glob("sys/bus/pci/devices/*")
    )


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
