"""Charts of a training run's loss and validation score."""

from collections.abc import Sequence

from msgspec import Struct

_WIDTH, _HEIGHT, _MARGIN = 420, 260, 50


class Epoch(Struct, frozen=True):
    """One epoch of a run's history."""

    number: int
    loss: float
    score: float | None  # None where there was no validation


def training_curves(history: Sequence[Epoch], metric: str) -> str:
    """Return two charts, as SVG."""
    losses = [(epoch.number, epoch.loss) for epoch in history]
    scores = [(epoch.number, epoch.score) for epoch in history if epoch.score is not None]
    charts = _chart("Training loss", losses, 0) + _chart(f"Validation {metric}, %", scores, _WIDTH)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * _WIDTH}" height="{_HEIGHT}"'
        ' font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
        f"{charts}</svg>\n"
    )


def _chart(title: str, points: Sequence[tuple[int, float]], left: int) -> str:
    if not points:
        return ""
    last, top = points[-1][0], max(value for _, value in points) or 1
    width, height = _WIDTH - 1.5 * _MARGIN, _HEIGHT - 1.5 * _MARGIN
    line = " ".join(
        f"{width * n / last:.1f},{height * (1 - value / top):.1f}" for n, value in points
    )
    grid = "".join(
        f'<path d="M0 {height * n / 4}h{width}" stroke="#ddd"/>'
        f'<text x="-6" y="{height * n / 4 + 4}" text-anchor="end">{top * (1 - n / 4):.3g}</text>'
        for n in range(5)
    )
    return (
        f'<g transform="translate({left + _MARGIN} {0.75 * _MARGIN})">{grid}'
        f'<text y="-14" font-weight="bold">{title}: {points[-1][1]:.4g}</text>'
        f'<text x="{width}" y="{height + 18}" text-anchor="end">epoch {last}</text>'
        f'<polyline points="{line}" fill="none" stroke="#1f6fb2" stroke-width="2"/></g>'
    )
