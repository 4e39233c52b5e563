"""Threads for kernels that release the GIL."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """Count the cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores or 1, math.ceil(quota / period))
    return cores or 1


class Workers:
    """Runs the parts of one job side by side, on the calling thread and a pool.

    Numba's own `parallel=True` is not used: its default pool aborts when two threads call at once.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(max(count - 1, 1), "pidnet")

    def run(self, part: Callable[[int, int], object], most: int | None = None) -> None:
        """Call `part(index, parts)` once for each index, on at most `most` threads."""
        parts = max(1, min(self.count, self.count if most is None else most))
        others = [self._pool.submit(part, index, parts) for index in range(1, parts)]
        try:
            part(0, parts)
        finally:
            for index, future in enumerate(others, 1):
                if future.cancel():  # no thread has taken it: the pool is busy, or lost in a fork
                    part(index, parts)
                else:
                    future.result()

    def close(self) -> None:
        """End the threads."""
        self._pool.shutdown()
