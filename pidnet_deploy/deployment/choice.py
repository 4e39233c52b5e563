"""The rules of the choice, as pure functions of what was measured."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.evaluation.comparison import Comparison
from pidnet_deploy.evaluation.results import ACCURACY_NOISE, Candidate, CandidateFigures
from pidnet_deploy.evaluation.timing import Latency

EASY_SPEEDUP = 2.0  # pruning usually reaches this with little loss
_MAX_MS = 3_600_000
_RUNGS, _SMALLEST_SCALE, _MIN_SIDE, _SIDE_STEP = 6, 0.25, 32, 8
_CACHE_GAIN = 1.25  # a smaller input may fit the caches better, and gain more than its area
_SPEEDUP_MARGIN = 1.1


class Rung(NamedTuple):
    """A smaller size of some weights, with their accuracy there in PyTorch."""

    weights: str
    size: Size
    accuracy: float


def check_max_latency(limit: object) -> float | None:
    """Validate a `max_latency` argument, which may be None."""
    if limit is None:
        return None
    if not isinstance(limit, bool) and isinstance(limit, Real) and 0 < float(limit) <= _MAX_MS:
        return float(limit)
    raise PidnetError(
        f"--max-latency is in milliseconds, above 0 and up to {_MAX_MS:,}, not {limit!r}"
    )


def ranking_miou(result: Comparison) -> float | None:
    """Return the mIoU, unless under two classes are labelled: it then misleads."""
    labelled = sum(stats.labelled_pixels > 0 for stats in result.classes.values())
    return result.miou if labelled > 1 else None


def accuracy(result: Comparison) -> float:
    """Return the mIoU, or else the agreement with the baseline. Both are in percent."""
    miou = ranking_miou(result)
    return 100 * result.agreement if miou is None else miou


def fits(latency: Latency, limit: float | None) -> bool:
    """Say whether the tail is inside the limit. The median is never above the tail."""
    return limit is None or latency.p99 <= limit


def choose(candidates: Sequence[Candidate], limit: float | None) -> Candidate | None:
    """Return the most accurate that fits the limit, or with no limit the fastest.

    Those within the noise of the most accurate tie with it, and the lowest median wins.
    """
    fitting = [c for c in candidates if fits(figures(c).latency_ms, limit)]
    if limit is not None and fitting:
        best = max(map(accuracy_of, fitting))
        fitting = [c for c in fitting if accuracy_of(c) >= best - ACCURACY_NOISE]
    return min(fitting, key=lambda c: (figures(c).latency_ms.p50, -accuracy_of(c)), default=None)


def ladder(top: Size, frame: Size) -> list[Size]:
    """Return sizes below `top` in the shape of `frame`, down to a quarter of either's sides."""
    first = math.sqrt(math.prod(top) / math.prod(frame))  # as a scale of the frame
    last = _SMALLEST_SCALE * min(first, 1)
    sizes = []
    for step in range(1, _RUNGS + 1):
        scale = first * (last / first) ** (step / _RUNGS)
        height, width = (_SIDE_STEP * round(side * scale / _SIDE_STEP) for side in frame)
        if min(height, width) >= _MIN_SIDE and height * width < math.prod(top):
            sizes.append((height, width))
    return [*dict.fromkeys(sizes)]


def why_not_build(
    rung: Rung, rungs: Sequence[Rung], built: Sequence[Candidate], to_beat: float, limit: float
) -> str:
    """Say why a rung cannot change the choice, or return an empty string if it can.

    The smallest is never ruled out by an estimate, so that "too slow" is always a measurement.
    """
    if rung.accuracy <= to_beat + ACCURACY_NOISE:
        return "no more accurate than an engine that is fast enough"
    area = math.prod(rung.size)
    if area == min(math.prod(other.size) for other in rungs if other.weights == rung.weights):
        return ""
    quickest: dict[int, float] = {}  # the best call, which other programs' load affects least
    for candidate in built:
        if candidate.figures and candidate.weights == rung.weights:
            other, best = math.prod(candidate.size), candidate.figures.latency_ms.best
            quickest[other] = min(best, quickest.get(other, best))
    bound = max((ms * min(area / other, 1) for other, ms in quickest.items()), default=0)
    return "too slow, by the timings of other sizes" if bound > _CACHE_GAIN * limit else ""


def needed_speedup(candidate: Candidate, limit: float) -> float:
    """Return the gain that brings the worse of its tails under the limit, with a margin."""
    return _SPEEDUP_MARGIN * candidate.worst_p99() / limit


def choose_to_compress(too_slow: Sequence[Candidate], limit: float) -> Candidate | None:
    """Return the fastest engine of the most accurate weights and size that are in easy reach.

    If none are, return the engine that needs the least gain.
    """
    by_gain = sorted(too_slow, key=lambda candidate: needed_speedup(candidate, limit))
    if easy := [c for c in by_gain if needed_speedup(c, limit) <= EASY_SPEEDUP]:
        best = max(easy, key=accuracy_of)
        return next(c for c in easy if (c.weights, c.size) == (best.weights, best.size))
    return next(iter(by_gain), None)


def figures(candidate: Candidate) -> CandidateFigures:
    """Return the figures of a candidate that was measured."""
    assert candidate.figures is not None
    return candidate.figures


def accuracy_of(candidate: Candidate) -> float:
    """Return a measured candidate's `accuracy` on the selection images."""
    return accuracy(figures(candidate).comparison)
