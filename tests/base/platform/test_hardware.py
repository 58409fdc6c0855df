"""Cores and memory, read from made-up /proc and /sys trees."""

import os
import subprocess
import sys

import pytest

from veizik_base.platform import hardware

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
def test_threads_follow_cores_and_the_quota(tmp_path, case):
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
