"""The speed and the memory of a `Segmenter`."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from itertools import cycle, islice

import numpy as np

from pidnet_deploy.artifacts.card import ORIGINAL
from pidnet_deploy.core.progress import bar
from pidnet_deploy.evaluation import timing
from pidnet_deploy.evaluation.machine import this_machine
from pidnet_deploy.evaluation.memory import measure_memory
from pidnet_deploy.evaluation.results import Measurements
from pidnet_deploy.evaluation.runners import Runner
from pidnet_deploy.evaluation.timing import Latency, measure, measure_fps
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.runtime.base import PHASES, PhaseTimer
from pidnet_deploy.runtime.segmenter import Segmenter

_WARM_UP = 10  # runs


def time_predict(
    runners: Sequence[Runner], images: Sequence[Pixels], seconds: float
) -> list[Latency]:
    """Return each runner's latency of `predict()`. They take turns, on the same images."""

    def call(runner: Runner) -> Callable[[], object]:
        frames = cycle(images)
        return lambda: runner.segmenter.predict(next(frames))

    return [*measure({runner: call(runner) for runner in runners}, seconds).values()]


def time_stream(
    segmenter: Segmenter, images: Sequence[Pixels], seconds: float, latency: Latency
) -> tuple[float, bool]:
    """Return the frames a second of `stream()`, and whether the machine was busy."""
    batch, calls = segmenter.card.batch or 1, max(8, int(1000 * seconds / latency.p50))
    return measure_fps(
        lambda frames: deque(segmenter.stream(frames), 0), images, calls * batch, warm_up=4 * batch
    )


def network_fps(segmenter: Segmenter, image: Pixels, seconds: float) -> tuple[float, bool]:
    """Return the rate of the network alone, as papers time it, and whether the machine was busy."""
    count = max(int(seconds * _WARM_UP / segmenter.time_network(image, _WARM_UP)), _WARM_UP)
    meter = timing.LoadMeter()
    return count / segmenter.time_network(image, count), meter.busy()


def measure_performance(
    runners: Sequence[Runner], images: Sequence[Pixels], seconds: float, progress: bool
) -> list[Measurements]:
    """Measure each runner's latency, the time of its phases, and its memory."""
    results = []
    with bar("Timing", progress, total=1 + len(runners), unit="step") as steps:
        latencies = time_predict(runners, images, seconds)
        steps.update()
        for runner, latency in zip(runners, latencies, strict=True):
            segmenter = runner.segmenter
            used = {k: getattr(segmenter, k) for k in ("backend", "device", "precision", "threads")}
            model = {"model": os.fspath(runner.model), "variant": segmenter.card.variant}
            measured = Measurements(
                **used,
                image_size=(images[0].shape[0], images[0].shape[1]),
                latency_ms=latency,
                fps=1000 / latency.p50,
                phases_ms=_time_phases(segmenter, images, max(3, latency.calls // 5)),
                memory=measure_memory(
                    images[0], {**used, **model, "size": segmenter.size or ORIGINAL}
                ),
                machine=this_machine(segmenter.device),
            )
            results.append(measured)
            steps.update()
    return results


def _time_phases(segmenter: Segmenter, images: Sequence[Pixels], calls: int) -> dict[str, float]:
    """Time the phases in separate calls, because on a GPU it means synchronising after each."""
    runs = []
    for image in islice(cycle(images), calls):
        timer = PhaseTimer()
        segmenter.predict(image, timer=timer)
        runs.append(timer.seconds)
    return {phase: 1000 * float(np.median([run[phase] for run in runs])) for phase in PHASES}
