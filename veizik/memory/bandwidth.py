"""How quickly this machine reads its memory, which bounds how quickly a CPU can generate."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

# Several times what the threads can keep in the processor's caches.
_LEAST_BYTES, _BYTES_PER_THREAD = 256 << 20, 32 << 20
_PASSES = 4


def measure_bandwidth(threads: int, free: int) -> float | None:
    """Bytes a second; None if the memory for the test can't be spared."""
    size = max(_LEAST_BYTES, threads * _BYTES_PER_THREAD)
    if size > free // 2:
        return None
    with ThreadPoolExecutor(threads) as pool:
        blocks = list(pool.map(lambda _: np.ones(size // threads // 4, np.int32), range(threads)))
        times = []
        for _ in range(_PASSES):
            start = time.perf_counter()
            list(pool.map(np.max, blocks))
            times.append(time.perf_counter() - start)
    return size / min(times)
