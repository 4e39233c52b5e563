"""The one timer, for latency and throughput. It detects other programs' load on the cores."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import TypeVar

import numpy as np
from msgspec import Struct

from pidnet_deploy.core.errors import PidnetError

Name = TypeVar("Name")
Value = TypeVar("Value")
_ROUNDS = 5
_MAX_CALLS = 1000
_WARM_UP_SECONDS = 0.03
_ATTEMPTS = 3
_IDLE_CHECKS, _IDLE_SECONDS = 4, 0.25
_BUSY_CORES, _BUSY_SHARE = 0.25, 0.1  # of the cores; a load above both is busy
_TICK_ERROR_SECONDS = 0.02  # the kernel counts each core's time in hundredths of a second


class Latency(Struct, frozen=True):
    """Milliseconds for one call."""

    p50: float
    p90: float
    p99: float
    best: float
    calls: int
    busy: bool = False  # other programs used the cores, so these figures are not to be relied on

    @classmethod
    def of(cls, seconds: Sequence[float], busy: bool = False) -> "Latency":
        """Summarise measured calls."""
        p50, p90, p99, best = (1000 * np.percentile(seconds, [50, 90, 99, 0])).tolist()
        return cls(p50, p90, p99, best, len(seconds), busy)


def check_seconds(seconds: float) -> None:
    """Refuse a timing's duration if it is out of range."""
    if not 0 <= seconds <= 3600:
        raise PidnetError(f"--seconds must be from 0 to 3600, not {seconds}")


def measure(
    calls: Mapping[Name, Callable[[], object]], seconds: float = 2.0, min_calls: int = 10
) -> dict[Name, Latency]:
    """Time each call for about `seconds`, and at least `min_calls` times.

    The calls take turns over several rounds, so that a passing load slows them all alike. Each
    turn starts with a warm-up, while caches refill and the previous call's threads stop spinning.
    A timing that other programs disturb is repeated, or else marked as busy.
    """
    samples, busy = retry_if_busy(lambda: _sample(calls, seconds, min_calls))
    return {name: Latency.of(taken, busy) for name, taken in samples.items()}


def measure_fps(
    stream: Callable[[Iterator[Value]], object], frames: Sequence[Value], count: int, warm_up: int
) -> tuple[float, bool]:
    """Return the rate at which `stream` consumes `count` frames, and if the machine was busy."""

    def rate(count: int) -> float:
        start = time.perf_counter()
        stream(islice(cycle(frames), count))
        return count / (time.perf_counter() - start)

    rate(warm_up)
    return retry_if_busy(lambda: rate(count))


def _sample(
    calls: Mapping[Name, Callable[[], object]], seconds: float, min_calls: int
) -> dict[Name, list[float]]:
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    for round_ in range(1, _ROUNDS + 1):
        for name, call in calls.items():
            warm = time.perf_counter() + _WARM_UP_SECONDS
            while time.perf_counter() < warm:
                call()
            taken, deadline = samples[name], time.perf_counter() + seconds / _ROUNDS
            while len(taken) < min_calls * round_ / _ROUNDS or (
                time.perf_counter() < deadline and len(taken) < _MAX_CALLS * round_ / _ROUNDS
            ):
                start = time.perf_counter()
                call()
                taken.append(time.perf_counter() - start)
    return samples


class LoadMeter:
    """Measures other programs' load since its creation. Outside Linux it never reports any."""

    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        self._start, self._before = time.perf_counter(), self._others_seconds()

    def busy(self) -> bool:
        """Say whether other programs have used the cores since the start."""
        used = self._others_seconds() - self._before
        allowed = max(_BUSY_CORES, _BUSY_SHARE * len(self._cores))
        error = _TICK_ERROR_SECONDS * len(self._cores) ** 0.5
        return used > allowed * (time.perf_counter() - self._start) + error

    def _others_seconds(self) -> float:
        """Return the cores' busy time minus this process's. Time stolen by a hypervisor counts."""
        with suppress(OSError):
            rows = map(str.split, Path("/proc/stat").read_text().splitlines())
            names = {f"cpu{core}" for core in self._cores}
            # Of user, nice, system, idle, iowait, irq, softirq and steal, all but idle and iowait.
            ticks = sum(int(row[n]) for row in rows if row[0] in names for n in (1, 2, 3, 6, 7, 8))
            return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
        return 0.0


def retry_if_busy(timing: Callable[[], Value]) -> tuple[Value, bool]:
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
