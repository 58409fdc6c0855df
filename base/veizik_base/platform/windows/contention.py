"""Leaves it to Windows to share the processors between the engine and other programs."""

import threading
from collections.abc import Collection


def openmp_settings(threads: int, *, contended: bool, gpu: bool) -> dict[str, str]:
    return {}


def is_contended(threads: int) -> bool:
    return False


def seconds_used_by_others(pids: Collection[int]) -> float:
    return 0


def threads_beside(load: float, most: int) -> int:
    return most


def unbind_other_threads(pid: int) -> None:
    pass


def keep_on_free_cpus(pid: int, threads: int, ended: threading.Event) -> None:
    pass
