"""Shares the processors between the engine's threads and other programs."""

import logging
import math
import os
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from veizik_base.platform.linux.hardware import cores, performance_cpus

_LOG = logging.getLogger(__name__)
_POLL_SECONDS, _SAMPLE_SECONDS, _FOLLOW_SECONDS = 0.001, 0.06, 0.25
# A terminal that shows the answer uses less of a processor than this, and a busy program more.
_LIGHT_LOAD = 0.35
_IDLE_LOAD = 0.01  # The system's own work on each processor, which adds up on a large machine.
_COST_OF_MOVING = 0.15

Loads = Mapping[int, float]  # the share of each processor that other programs use


def openmp_settings(threads: int, *, contended: bool, gpu: bool) -> dict[str, str]:
    """Return the environment that says where the threads run, and how they wait for each other.

    A waiting thread spins, and then sleeps. The default of 300,000 spins can waste a whole time
    slice on a thread that another program has displaced.
    """
    if contended:
        return {"GOMP_SPINCOUNT": "0", "KMP_BLOCKTIME": "0"}  # for GCC's OpenMP, and for Clang's
    # Left free, two threads end up on one core when other work starts, and spin in each other's
    # way. Binding fewer threads than cores would crowd every engine onto the first cores. It would
    # also confine a GPU driver's threads, and starve a process of low priority.
    quick = cores(_quick_cpus(*os.sched_getaffinity(0)))
    bound = threads == len(quick) and not gpu and os.nice(0) <= 0
    places = ",".join(f"{{{','.join(map(str, core))}}}" for core in quick)
    settings = {"OMP_PLACES": places, "OMP_PROC_BIND": "true"} if bound else {}
    if os.uname().machine == "x86_64":  # One spin takes far less time on other processors.
        settings["GOMP_SPINCOUNT"] = "10000" if bound else "1000"
    return settings


def unbind_other_threads(pid: int) -> None:
    """Free the threads that only inherited the main thread's core, such as those for requests."""
    with suppress(OSError):
        first, cpus = os.sched_getaffinity(pid), os.sched_getaffinity(0)
        for task in _tasks(pid):
            if task != pid and os.sched_getaffinity(task) == first:
                os.sched_setaffinity(task, cpus)


def is_contended(threads: int) -> bool:
    """Return whether other programs leave fewer than `threads` processors free."""
    cpus = _quick_cpus(*os.sched_getaffinity(0))
    threads = min(threads, len(cpus))
    with suppress(OSError, ValueError, LookupError):
        before, began = _busy_seconds(cpus), time.monotonic()
        # One quiet moment settles it, so only a busy machine waits for the whole sample.
        while _running_tasks() > len(cpus) - threads + 1:
            if (seconds := time.monotonic() - began) >= _SAMPLE_SECONDS:
                loads = _loads(before, _busy_seconds(cpus), seconds)
                return _free(sum(loads.values()), len(loads)) < threads
            time.sleep(_POLL_SECONDS)
    return False


def seconds_used_by_others(pids: Collection[int]) -> float:
    """Return a running total of the processor time of every process but these."""
    with suppress(OSError, ValueError, LookupError):
        busy = _busy_seconds(_quick_cpus(*os.sched_getaffinity(0)))
        return sum(busy.values()) - sum(map(_process_seconds, pids))
    return 0


def threads_beside(load: float, most: int) -> int:
    """Return how many threads to run while others keep `load` processors busy."""
    cpus = len(_quick_cpus(*os.sched_getaffinity(0)))
    return min(most, _cpus_to_take(_free(load, cpus), most))


def choose_cpus(loads: Loads, threads: int, current: Collection[int]) -> set[int]:
    """Return the processors on which `threads` threads should run."""
    free = _free(sum(loads.values()), len(loads))
    if free >= threads:
        return set(loads)
    ranked = sorted(loads, key=lambda cpu: loads[cpu] + _COST_OF_MOVING * (cpu not in current))
    return set(ranked[: _cpus_to_take(free, threads)])


def keep_on_free_cpus(pid: int, threads: int, ended: threading.Event) -> None:
    """Move a process's threads to the processors that others leave free, until `ended` is set."""
    current = cpus = os.sched_getaffinity(0)
    with suppress(OSError, ValueError, LookupError):  # It has ended, or /proc lacks the figures.
        while not ended.is_set():
            before, used, began = _busy_seconds(cpus), _process_seconds(pid), time.monotonic()
            ended.wait(_FOLLOW_SECONDS)
            after, own = _busy_seconds(cpus), (_process_seconds(pid) - used) / len(current)
            after = {cpu: busy - own * (cpu in current) for cpu, busy in after.items()}
            chosen = choose_cpus(_loads(before, after, time.monotonic() - began), threads, current)
            if chosen != current:
                _LOG.debug("The engine moves to the processors %s.", sorted(chosen))
                current = chosen
                for task in _tasks(pid):
                    with suppress(ProcessLookupError):
                        os.sched_setaffinity(task, chosen)


@cache
def _quick_cpus(*allowed: int) -> frozenset[int]:
    """A server asks at every answer, and finding out reads a file for each processor."""
    return frozenset(performance_cpus(allowed))


def _tasks(pid: int) -> list[int]:
    return [int(task.name) for task in Path(f"/proc/{pid}/task").iterdir()]


def _free(load: float, cpus: int) -> int:
    return cpus - max(0, math.ceil(load - _LIGHT_LOAD - _IDLE_LOAD * cpus))


def _cpus_to_take(free: int, threads: int) -> int:
    """Take at least one processor for every two threads, as a fair share of a crowded machine."""
    return max(free, math.ceil(threads / 2))


def _loads(before: Loads, after: Loads, seconds: float) -> Loads:
    return {cpu: (after[cpu] - before[cpu]) / seconds for cpu in before}


def _running_tasks() -> int:
    return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])


def _busy_seconds(cpus: Collection[int]) -> Loads:
    """Return the time that each processor has worked, apart from work that gives way to ours."""
    user, nice, system = 1, 2, 3
    columns = (user, nice, system) if os.nice(0) > 0 else (user, system)
    rows = {row[0]: row for row in map(str.split, Path("/proc/stat").read_text().splitlines())}
    return {cpu: sum(_seconds(rows[f"cpu{cpu}"][column]) for column in columns) for cpu in cpus}


def _process_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(_seconds, fields[11:13]))


def _seconds(ticks: str) -> float:
    return int(ticks) / os.sysconf("SC_CLK_TCK")
