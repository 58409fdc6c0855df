"""Measures this machine's memory bandwidth, which limits how quickly a CPU can generate."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

# Several times what the threads can keep in the processor's caches.
_LEAST_BYTES, _BYTES_PER_THREAD = 256 << 20, 32 << 20
_PASSES = 4


def measure_bandwidth(threads: int, free: int) -> float | None:
    """Return the bytes read per second, or None if there is too little free memory to test."""
    size = max(_LEAST_BYTES, threads * _BYTES_PER_THREAD)
    if size > free // 2:
        return None
    with ThreadPoolExecutor(threads) as pool:
        blocks = list(pool.map(lambda _: np.ones(size // threads // 4, np.int32), range(threads)))
        seconds = min(max(pool.map(_read, blocks)) for _ in range(_PASSES))
    return size / seconds if seconds else None


def _read(block: NDArray[np.int32]) -> float:
    # The thread's own time, so that a busy machine does not lower what is given as a ceiling.
    start = time.thread_time()
    block.max()
    return time.thread_time() - start
