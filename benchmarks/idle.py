"""The timer for published figures, which stops the benchmark if the machine is busy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pidnet_deploy.evaluation import timing

_BUSY = "other programs are using the cores; run this again on an idle machine"


def measure(
    calls: Mapping[str, Callable[[], object]], seconds: float, least: int = 10
) -> dict[str, timing.Latency]:
    """Return each call's latency, from at least `least` calls."""
    latencies = timing.measure(calls, seconds, least)
    if any(latency.busy for latency in latencies.values()):
        raise SystemExit(_BUSY)
    return latencies


def measure_fps(
    stream: Callable[[Iterator[Any]], object], frames: Sequence[Any], count: int
) -> float:
    """Return the rate at which `stream` consumes `count` frames."""
    fps, busy = timing.measure_fps(stream, frames, count, warm_up=2)
    if busy:
        raise SystemExit(_BUSY)
    return fps
