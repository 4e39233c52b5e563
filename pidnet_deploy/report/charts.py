"""Charts, and the legend of a model's classes."""

import html
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.report.markup import Markup, tag

_WIDTH, _HEIGHT = 440, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 426, 10, 238
_LABEL_GAP = 14
_LABEL_SHIFTS = (0, -10), (0, 20), (-15, 5), (11, -7), (11, 17), (0, -25), (0, 35)


class Point(NamedTuple):
    """One engine in a scatter plot."""

    label: str
    title: str  # its tooltip
    latency: float
    miou: float | None
    agreement: float
    kind: str  # its style: "chosen", "inside", "outside" or "baseline"
    tail: float | None = None  # its p99, which is drawn as a whisker


def scatter(
    points: Sequence[Point], floor: float | None, metric: str, limit: float | None = None
) -> Markup:
    """Plot mIoU, or without labels agreement, against latency.

    `floor` is the least accuracy and `limit` the most latency. Each is drawn as a line.
    """
    spans = [limit, *(time for point in points for time in (point.latency, point.tail))]
    times = [math.log10(time) for time in spans if time]
    fast, slow = min(times) - 0.12, max(times) + 0.12
    scores = [100 * point.agreement if point.miou is None else point.miou for point in points]
    shown = scores if floor is None else [*scores, floor]
    margin = max(max(shown) - min(shown), 0.1) * 0.2
    low, high = min(shown) - margin, max(shown) + margin

    def x_of(latency: float) -> int:
        return round(_LEFT + (math.log10(latency) - fast) / (slow - fast) * (_RIGHT - _LEFT))

    def y_of(score: float) -> int:
        return round(_BOTTOM - (score - low) / (high - low) * (_BOTTOM - _TOP))

    def horizontal_line(score: float, kind: str) -> Markup:
        return tag("line", x1=_LEFT, x2=_RIGHT, y1=y_of(score), y2=y_of(score), class_=kind)

    parts = []
    digits = (1, 2, 5) if slow - fast > 0.8 else (1, 1.5, 2, 3, 5, 7)
    for tick in _round_numbers(-3, 6, (1,) if slow - fast > 2.5 else digits):
        if fast <= math.log10(tick) <= slow:
            x = x_of(tick)
            parts.append(tag("line", x1=x, x2=x, y1=_TOP, y2=_BOTTOM, class_="grid"))
            parts.append(tag("text", f"{tick:g}", x=x, y=_BOTTOM + 16))
    step = next(n for n in _round_numbers(-2, 3, (1, 2, 5)) if n >= (high - low) / 6)
    for n in range(math.ceil(max(low, 0) / step), math.floor(min(high, 100) / step) + 1):
        parts.append(horizontal_line(n * step, "grid"))
        parts.append(tag("text", f"{n * step:g}", x=_LEFT - 6, y=y_of(n * step) + 4, class_="end"))
    if floor is not None:
        parts.append(horizontal_line(floor, "budget"))
        parts.append(tag("text", "least allowed", x=_RIGHT, y=y_of(floor) + 15, class_="end"))
    if limit is not None:
        x = x_of(limit)
        parts.append(tag("line", x1=x, x2=x, y1=_TOP, y2=_BOTTOM, class_="budget limit"))
        side, shift = ("end", -5) if x > (_LEFT + _RIGHT) / 2 else ("start", 5)
        parts.append(tag("text", f"limit, {limit:g} ms", x=x + shift, y=_BOTTOM - 5, class_=side))
    dots = [(x_of(point.latency), y_of(score)) for point, score in zip(points, scores, strict=True)]
    drawn = sorted(zip(points, dots, strict=True), key=lambda pair: pair[0].kind == "chosen")
    for point, (x, y) in drawn:
        if point.tail is not None:
            path = f"M{x} {y}H{x_of(point.tail)}m0 -4v8"
            parts.append(tag("path", d=path, class_=f"tail {point.kind}"))
    for point, (x, y) in drawn:
        parts.append(tag("circle", tag("title", point.title), cx=x, cy=y, r=6, class_=point.kind))
    for point, (x, y) in zip(points, _label_positions(dots), strict=True):
        parts.append(tag("text", point.label, x=x, y=y, class_="label"))
    parts.append(tag("text", "latency, ms (log scale)", x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 6))
    parts.append(tag("text", metric, transform=f"translate(12 {_BOTTOM // 2}) rotate(-90)"))
    box, name = f"0 0 {_WIDTH} {_HEIGHT}", f"{metric} against latency"
    return tag("svg", parts, viewBox=box, role="img", aria_label=name)


def stacked_bar(parts: Mapping[str, float], whole: float) -> Markup:
    """Draw parts end to end, in a track that stands for `whole`. Each key is a style."""
    pieces = (tag("i", class_=k, style=f"width:{100 * v / whole:.2f}%") for k, v in parts.items())
    return tag("div", pieces, class_="bar")


def legend(card: Card, css_class: str) -> bytes:
    """Draw each class's id, colour and name. Earlier legends are recognised by their bytes."""
    rows = []
    for n, (name, colour) in enumerate(zip(card.classes, card.palette, strict=True)):
        text = html.escape("".join(letter if letter.isprintable() else " " for letter in name))
        rows.append(
            f'<rect x="8" y="{8 + 24 * n}" width="28" height="18" fill="rgb{colour}"/>'
            f'<text x="44" y="{22 + 24 * n}">{n}: {text}</text>'
        )
    size = f'width="{100 + 14 * max(map(len, card.classes))}" height="{10 + 24 * len(rows)}"'
    return (
        f'<svg class="{css_class}" xmlns="http://www.w3.org/2000/svg" {size}'
        ' font-family="sans-serif" font-size="14"><rect width="100%" height="100%" fill="white"/>'
        f"{''.join(rows)}</svg>\n"
    ).encode()


def _label_positions(dots: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Place each dot's label at the nearest spot that is clear of dots and other labels."""
    taken = [(x, y + 5) for x, y in dots]  # a label's position is its foot, not its centre
    for x, y in dots:
        spots = [(x + right, y + down) for right, down in _LABEL_SHIFTS]
        free = (s for s in spots if all(math.dist(s, other) >= _LABEL_GAP for other in taken))
        taken.append(next(free, spots[0]))
    return taken[len(dots) :]


def _round_numbers(low_power: int, high_power: int, digits: Sequence[float]) -> list[float]:
    return [digit * 10.0**power for power in range(low_power, high_power) for digit in digits]
