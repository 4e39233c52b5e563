"""The report's charts."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pidnet_deploy.report.markup import Markup, tag

_WIDTH, _HEIGHT = 440, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 426, 10, 238
_LABEL_GAP = 15


class Point(NamedTuple):
    """One engine."""

    label: str
    title: str
    latency: float
    score: float
    kind: str  # its style: "chosen", "inside", "outside" or "baseline"


def scatter(points: Sequence[Point], floor: float | None, metric: str) -> Markup:
    """Plot accuracy against latency, with a line at the least accuracy that the budget allows."""
    times = [math.log10(point.latency) for point in points]
    fast, slow = min(times) - 0.12, max(times) + 0.12
    scores = [point.score for point in points] + ([] if floor is None else [floor])
    margin = max(max(scores) - min(scores), 0.1) * 0.2
    low, high = min(scores) - margin, max(scores) + margin

    def across(latency: float) -> int:
        return round(_LEFT + (math.log10(latency) - fast) / (slow - fast) * (_RIGHT - _LEFT))

    def down(score: float) -> int:
        return round(_BOTTOM - (score - low) / (high - low) * (_BOTTOM - _TOP))

    def level(score: float, kind: str) -> Markup:
        return tag("line", x1=_LEFT, x2=_RIGHT, y1=down(score), y2=down(score), class_=kind)

    parts = []
    for tick in _round_numbers(-3, 6, (1, 2, 5) if slow - fast > 0.8 else (1, 1.5, 2, 3, 5, 7)):
        if fast <= math.log10(tick) <= slow:
            x = across(tick)
            parts.append(tag("line", x1=x, x2=x, y1=_TOP, y2=_BOTTOM, class_="grid"))
            parts.append(tag("text", f"{tick:g}", x=x, y=_BOTTOM + 16))
    step = next(n for n in _round_numbers(-2, 3, (1, 2, 5)) if n >= (high - low) / 6)
    for n in range(math.ceil(max(low, 0) / step), math.floor(min(high, 100) / step) + 1):
        parts.append(level(n * step, "grid"))
        parts.append(tag("text", f"{n * step:g}", x=_LEFT - 6, y=down(n * step) + 4, class_="end"))
    if floor is not None:
        parts.append(level(floor, "budget"))
        parts.append(tag("text", "least allowed", x=_RIGHT, y=down(floor) + 15, class_="end"))
    placed: list[tuple[int, int]] = []
    for point in points:
        x, y = across(point.latency), down(point.score)
        spots = [(x, y + shift) for shift in (-10, 20, -25, 35)]
        clear = (s for s in spots if all(math.dist(s, other) >= _LABEL_GAP for other in placed))
        placed.append(next(clear, spots[0]))
        parts.append(tag("circle", tag("title", point.title), cx=x, cy=y, r=6, class_=point.kind))
        parts.append(tag("text", point.label, x=x, y=placed[-1][1], class_="label"))
    parts.append(tag("text", "latency, ms (log scale)", x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 6))
    parts.append(tag("text", metric, transform=f"translate(12 {_BOTTOM // 2}) rotate(-90)"))
    box, name = f"0 0 {_WIDTH} {_HEIGHT}", f"{metric} against latency"
    return tag("svg", parts, viewBox=box, role="img", aria_label=name)


def stacked_bar(parts: Mapping[str, float], whole: float) -> Markup:
    """Draw parts end to end, in a track that stands for `whole`. Each key is a style."""
    pieces = (tag("i", class_=k, style=f"width:{100 * v / whole:.2f}%") for k, v in parts.items())
    return tag("div", pieces, class_="bar")


def _round_numbers(least: int, most: int, digits: Sequence[float]) -> list[float]:
    return [digit * 10.0**power for power in range(least, most) for digit in digits]
