"""The bench's figures for speed and memory."""

import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from pidnet_deploy.core.files import PathLike
from pidnet_deploy.core.progress import bar
from pidnet_deploy.evaluation.footprint import footprint
from pidnet_deploy.evaluation.load import when_idle
from pidnet_deploy.evaluation.machine import this_machine
from pidnet_deploy.evaluation.results import Measurements
from pidnet_deploy.evaluation.timing import Latency, measure
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.runtime.base import PHASES, PhaseTimer
from pidnet_deploy.runtime.segmenter import Segmenter


def time_sides(
    contenders: dict[str, tuple[Segmenter, PathLike]],
    images: Sequence[Pixels],
    seconds: float,
    progress: bool,
) -> dict[str, Measurements]:
    """Measure each segmenter, given with the model that it was opened from."""

    def calls(segmenter: Segmenter) -> Callable[[], object]:
        turns = itertools.cycle(images)
        return lambda: segmenter.predict(next(turns))

    sides = {}
    with bar("Timing", progress, total=1 + len(contenders), unit="step") as steps:
        latencies = measure({name: calls(pair[0]) for name, pair in contenders.items()}, seconds)
        steps.update()
        for name, (segmenter, model) in contenders.items():
            latency = latencies[name]
            used = {k: getattr(segmenter, k) for k in ("backend", "device", "precision", "threads")}
            again = {"model": os.fspath(model), "variant": segmenter.card.variant}
            sides[name] = Measurements(
                **used,
                image_size=(images[0].shape[0], images[0].shape[1]),
                latency_ms=latency,
                fps=1000 / latency.p50,
                phases_ms=_phases(segmenter, images, max(3, latency.calls // 5)),
                memory=footprint(images[0], {**used, **again, "size": segmenter.size}),
                machine=this_machine(segmenter.device),
            )
            steps.update()
    return sides


def _phases(segmenter: Segmenter, images: Sequence[Pixels], calls: int) -> dict[str, float]:
    """Time the phases in calls of their own, because on a GPU it means waiting after each."""
    runs = []
    for image in itertools.islice(itertools.cycle(images), calls):
        timer = PhaseTimer()
        segmenter.predict(image, timer=timer)
        runs.append(timer.seconds)
    return {phase: 1000 * float(np.median([run[phase] for run in runs])) for phase in PHASES}


def time_stream(
    segmenter: Segmenter, images: Sequence[Pixels], seconds: float, latency: Latency
) -> tuple[float, bool]:
    """Return the frames a second of `stream()`, and whether the machine was busy."""

    def rate(calls: int) -> float:
        frames, start = calls * (segmenter.card.batch or 1), time.perf_counter()
        deque(segmenter.stream(itertools.islice(itertools.cycle(images), frames)), 0)
        return frames / (time.perf_counter() - start)

    rate(4)  # warms up
    return when_idle(lambda: rate(max(8, int(1000 * seconds / latency.p50))))
