"""Noticing other programs on this process's cores, which would spoil a timing."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

Value = TypeVar("Value")

BUSY_NOTE = (
    "the machine was busy: other programs used its cores during the timing, so no speed-up is"
    " given; measure again when it is idle"
)
_ATTEMPTS = 3
_IDLE_CHECKS, _IDLE_SECONDS = 4, 0.25
_LEAST_CORES, _LEAST_SHARE = 0.25, 0.1  # what the others must use to count, whichever is more
_TICK_ERROR_SECONDS = 0.02  # the kernel counts each core's time in hundredths of a second


class LoadMeter:
    """Starts watching when it is made. It needs Linux, and elsewhere never reports a load."""

    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        self._start, self._before = time.perf_counter(), self._others_seconds()

    def busy(self) -> bool:
        """Say whether other programs have used the cores since the start."""
        used = self._others_seconds() - self._before
        allowed = max(_LEAST_CORES, _LEAST_SHARE * len(self._cores))
        error = _TICK_ERROR_SECONDS * len(self._cores) ** 0.5
        return used > allowed * (time.perf_counter() - self._start) + error

    def _others_seconds(self) -> float:
        """Return the cores' working time less our own. A hypervisor's other guests count too."""
        with suppress(OSError):
            rows = map(str.split, Path("/proc/stat").read_text().splitlines())
            names = {f"cpu{core}" for core in self._cores}
            # Of user, nice, system, idle, iowait, irq, softirq and steal, all but the two waits.
            ticks = sum(int(row[n]) for row in rows if row[0] in names for n in (1, 2, 3, 6, 7, 8))
            return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
        return 0.0


def when_idle(timing: Callable[[], Value]) -> tuple[Value, bool]:
    """Run a timing, and repeat it if other programs disturbed it and have stopped since.

    Return its result, and whether the machine was busy during it.
    """
    for attempt in range(1, _ATTEMPTS + 1):
        meter = LoadMeter()
        result = timing()
        busy = meter.busy()
        if not busy or attempt == _ATTEMPTS or not _becomes_idle():
            break
    return result, busy


def _becomes_idle() -> bool:
    for _ in range(_IDLE_CHECKS):
        meter = LoadMeter()
        time.sleep(_IDLE_SECONDS)
        if not meter.busy():
            return True
    return False
