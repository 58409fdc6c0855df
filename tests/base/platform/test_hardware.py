"""Cores and memory, read from made-up /proc and /sys trees."""

import os
import subprocess
import sys

import pytest

from veizik_base.platform.linux import hardware

GIB = 1 << 30
V2 = {"proc/self/cgroup": "0::/pod/app\n"}
V1 = {"proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n"}
GROUPS = "sys/fs/cgroup"


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}")
    return root


def v1_quota(quota):
    return V1 | {f"{GROUPS}/cpu/cpu.cfs_quota_us": quota, f"{GROUPS}/cpu/cpu.cfs_period_us": 100000}


CORES = {
    "nothing known": ({}, 8),
    "two threads a core": (
        {
            f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}"
            for n in range(8)
        },
        4,
    ),
    "efficiency cores": ({"sys/devices/cpu_core/cpus": "0-2,5\n"}, 4),
    "only efficiency cores are allowed": ({"sys/devices/cpu_core/cpus": "8-11\n"}, 8),
    "big, middle and little cores": (
        {
            f"sys/devices/system/cpu/cpu{n}/cpu_capacity": capacity
            for n, capacity in enumerate([400] * 3 + [730] * 3 + [1024] * 2)
        },
        5,
    ),
    "a weight outside Kubernetes": (V2 | {f"{GROUPS}/cpu.weight": 79}, 8),
    "no quota": (V2 | {f"{GROUPS}/pod/app/cpu.max": "max 100000\n"}, 8),
    "quota rounds down": (V2 | {f"{GROUPS}/pod/app/cpu.max": "250000 100000\n"}, 2),
    "half a core": (V2 | {f"{GROUPS}/pod/app/cpu.max": "50000 100000\n"}, 1),
    "quota above affinity": (V2 | {f"{GROUPS}/pod/app/cpu.max": "6400000 100000\n"}, 8),
    "parent's quota": (
        V2 | {f"{GROUPS}/pod/app/cpu.max": "max 100000", f"{GROUPS}/pod/cpu.max": "300000 100000"},
        3,
    ),
    "version 1 in a container": (v1_quota(200000), 2),
    "version 1 with no quota": (v1_quota(-1), 8),
}
MEMORY = {
    "no container": ({}, 16 * GIB),
    "no limit": (V2 | {f"{GROUPS}/pod/app/memory.max": "max"}, 16 * GIB),
    "cached files count as free": (
        V2
        | {
            f"{GROUPS}/pod/app/memory.max": 4 * GIB,
            f"{GROUPS}/pod/app/memory.current": 3 * GIB,
            f"{GROUPS}/pod/app/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}",
        },
        3 * GIB,
    ),
    "parent's soft limit": (V2 | {f"{GROUPS}/pod/memory.high": 2 * GIB}, 2 * GIB),
    "over its limit": (
        V2 | {f"{GROUPS}/pod/memory.high": GIB, f"{GROUPS}/pod/memory.current": 2 * GIB},
        0,
    ),
    "limit above the machine's": (V2 | {f"{GROUPS}/pod/app/memory.max": 64 * GIB}, 16 * GIB),
    "version 1": (
        V1
        | {
            f"{GROUPS}/memory/memory.limit_in_bytes": 8 * GIB,
            f"{GROUPS}/memory/memory.usage_in_bytes": 3 * GIB,
            f"{GROUPS}/memory/memory.stat": f"total_inactive_file {GIB}",
        },
        6 * GIB,
    ),
}


@pytest.mark.parametrize("case", CORES)
def test_threads_follow_cores_and_the_quota(tmp_path, monkeypatch, case):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    files, expected = CORES[case]
    assert hardware.usable_cores(range(8), tree(tmp_path, files)) == expected


@pytest.mark.parametrize("case", MEMORY)
def test_free_memory_follows_the_tightest_limit(tmp_path, case):
    files, expected = MEMORY[case]
    system = {"proc/meminfo": f"MemTotal: {32 << 20} kB\nMemAvailable: {16 << 20} kB\n"}
    assert hardware.available_memory(tree(tmp_path, system | files)) == expected


def test_threads_follow_real_affinity():
    script = (
        f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\n"
        "from veizik_base.platform.hardware import default_threads; print(default_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"1\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (V2 | {f"{GROUPS}/cpu.weight": 79}, 2),
        (V2 | {f"{GROUPS}/pod/cpu.weight": 2000, f"{GROUPS}/pod/app/cpu.weight": 157}, 4),
        (V1 | {f"{GROUPS}/cpu/cpu.shares": 2048}, 2),
        (V2 | {f"{GROUPS}/cpu.weight": 4}, 1),
        (V2 | {f"{GROUPS}/cpu.weight": 1}, 64),
        (V2 | {f"{GROUPS}/cpu.weight": 79, f"{GROUPS}/cpu.max": "800000 100000"}, 8),
    ],
)
def test_a_pod_with_no_limit_takes_the_cores_that_it_asked_for(
    tmp_path, monkeypatch, files, expected
):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "kubernetes.invalid")
    assert hardware.usable_cores(range(64), tree(tmp_path, files)) == expected


@pytest.mark.parametrize(("gib", "expected"), [(2, (0, 0)), (96, (96 * GIB, 95 * GIB))])
def test_memory_set_aside_is_neither_a_cards_nor_a_desktops(tmp_path, gib, expected):
    card, integrated = "sys/class/drm/card0/device", "sys/class/drm/card1/device"
    files = {
        f"{card}/mem_info_vram_total": 24 * GIB,
        f"{card}/mem_busy_percent": 0,
        f"{integrated}/mem_info_vram_total": gib * GIB,
        f"{integrated}/mem_info_vram_used": GIB,
    }
    assert hardware.gpu_set_aside(tree(tmp_path, files)) == expected


@pytest.mark.parametrize(("kind", "found"), [("0x030200", True), ("0x040300", False)])
def test_an_nvidia_card_is_found_without_its_driver(tmp_path, kind, found):
    device = "sys/bus/pci/devices/0000:01:00.0"
    files = {f"{device}/vendor": "0x10de\n", f"{device}/class": kind}
    assert hardware.has_nvidia_card(tree(tmp_path, files)) == found
