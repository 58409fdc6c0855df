import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.needs import unavailable, wait_for
from tests.support.processes import busy_processes
from tests.support.starting import guard
from veizik.engine.launch import LaunchOptions
from veizik.engine.memory.plan import LoadOptions
from veizik.engine.server import Server
from veizik_base.platform.linux.contention import (
    choose_cpus,
    is_contended,
    keep_on_free_cpus,
    openmp_settings,
)
from veizik_base.platform.linux.hardware import cores, performance_cpus

CORES = len(cores(performance_cpus(os.sched_getaffinity(0))))


@pytest.mark.parametrize(
    ("loads", "threads", "current", "chosen"),
    [
        ([0.1, 0.2], 2, {0}, {0, 1}),  # a terminal that shows the answer
        ([0.01] * 64, 64, {0}, set(range(64))),
        ([1, 0], 2, {0, 1}, {1}),
        ([1, 1], 2, {1}, {1}),
        ([0.5, 0.45], 2, {0}, {0}),  # too little to gain by moving
        ([0.5, 0], 2, {0}, {1}),  # two engines had chosen the same one
        ([1, 0, 0, 0], 2, {0, 1, 2, 3}, {0, 1, 2, 3}),
        ([0, 1, 0, 0], 4, {0, 1, 2, 3}, {0, 2, 3}),
        ([1, 1, 0.9, 0.9], 4, {0, 1, 2, 3}, {2, 3}),
    ],
)
def test_threads_go_where_others_leave_room(loads, threads, current, chosen):
    assert choose_cpus(dict(enumerate(loads)), threads, current) == chosen


def test_process_makes_room_for_busy_ones():
    cpus, ended = os.sched_getaffinity(0), threading.Event()
    if len(cpus) < 2:
        unavailable("there is only one processor")
    idle = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    with idle, busy_processes(len(cpus)):
        wait_for(lambda: is_contended(len(cpus)), "the load to be noticed")
        threading.Thread(target=keep_on_free_cpus, args=(idle.pid, len(cpus), ended)).start()
        try:
            wait_for(lambda: os.sched_getaffinity(idle.pid) < cpus, "the process to be moved")
        finally:
            ended.set()
            idle.kill()


def test_engine_with_a_thread_for_each_core_binds_one_to_each(reader, monkeypatch):
    monkeypatch.setattr(os, "nice", lambda increment: 0)
    verified, load = guard(reader.home, "qwen35_0p8b"), LoadOptions(256, threads=CORES)
    with Server(verified, load, LaunchOptions(suit_load=False)) as server:
        server.call("/completion", {"prompt": "Hello", "n_predict": 2})
        tasks = Path(f"/proc/{server.child.pid}/task").iterdir()
        places = [frozenset(os.sched_getaffinity(int(task.name))) for task in tasks]
    assert len({place for place in places if len(cores(place)) == 1}) == CORES
    assert places.count(os.sched_getaffinity(0)) >= 4  # the threads for requests


@pytest.mark.parametrize(
    ("threads", "contended", "gpu", "niceness", "bound"),
    [
        (CORES, False, False, 0, True),
        (CORES + 1, False, False, 0, False),
        (CORES - 1, False, False, 0, False),
        (CORES, True, False, 0, False),
        (CORES, False, True, 0, False),
        (CORES, False, False, 10, False),
    ],
)
def test_threads_are_bound_only_where_it_helps(
    monkeypatch, threads, contended, gpu, niceness, bound
):
    monkeypatch.setattr(os, "nice", lambda increment: niceness)
    assert ("OMP_PROC_BIND" in openmp_settings(threads, contended=contended, gpu=gpu)) == bound


def test_threads_are_bound_to_performance_cores_alone(monkeypatch):
    first = min(os.sched_getaffinity(0))
    monkeypatch.setattr("veizik_base.platform.linux.contention._quick_cpus", lambda *cpus: {first})
    monkeypatch.setattr(os, "nice", lambda increment: 0)
    assert openmp_settings(1, contended=False, gpu=False)["OMP_PLACES"] == f"{{{first}}}"
