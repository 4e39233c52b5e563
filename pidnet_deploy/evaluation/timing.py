"""The one timer, for the bench and for the benchmarks."""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec import Struct

from pidnet_deploy.evaluation.load import when_idle

_ROUNDS = 5
_MOST_CALLS = 1000
_SETTLE_SECONDS = 0.03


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


def measure(
    calls: Mapping[str, Callable[[], object]], seconds: float = 2.0, least: int = 10
) -> dict[str, Latency]:
    """Time each call for about `seconds`, and at least `least` times.

    The contenders take turns over several rounds, so that a busy spell slows them all alike. Each
    turn opens with untimed calls, while caches refill and the last one's threads stop spinning.
    A timing that other programs disturb is repeated, or else marked as busy.
    """
    samples, busy = when_idle(lambda: _sample(calls, seconds, least))
    return {name: Latency.of(taken, busy) for name, taken in samples.items()}


def _sample(
    calls: Mapping[str, Callable[[], object]], seconds: float, least: int
) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for round_ in range(1, _ROUNDS + 1):
        for name, call in calls.items():
            settled = time.perf_counter() + _SETTLE_SECONDS
            while time.perf_counter() < settled:
                call()
            taken, deadline = samples[name], time.perf_counter() + seconds / _ROUNDS
            while len(taken) < least * round_ / _ROUNDS or (
                time.perf_counter() < deadline and len(taken) < _MOST_CALLS * round_ / _ROUNDS
            ):
                start = time.perf_counter()
                call()
                taken.append(time.perf_counter() - start)
    return samples
