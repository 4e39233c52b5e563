"""A large image at its own scale, as overlapping tiles whose logits fade into each other."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Card, Size
from pidnet_deploy.imaging.frames import Frame
from pidnet_deploy.imaging.reference import Logits

_DEFAULT_TILE = (1024, 1024)
_MAX_TILE_PIXELS = 2**21  # weights that were trained on larger images get the default


def tile_size(card: Card) -> Size:
    """Return the size of the tiles, where the user gives none."""
    if card.plan:
        return card.plan.usual[1:]
    height, width = trained = card.trained_size or _DEFAULT_TILE
    return card.size or (trained if height * width <= _MAX_TILE_PIXELS else _DEFAULT_TILE)


class Span(NamedTuple):
    """A tile's place along one axis, counted in logits."""

    start: int
    weights: NDArray[np.float32]  # at each place, those of all tiles sum to 1


def spans(total: int, tile: int) -> list[Span]:
    """Cover `total` logits with evenly spaced tiles that overlap by a quarter or more."""
    tile = min(tile, total)
    gaps = -(-(total - tile) // (tile - tile // 4))
    starts = [(total - tile) * n // max(gaps, 1) for n in range(gaps + 1)]
    # A logit counts less the nearer it is to its tile's edge, where the network saw less.
    taper = np.minimum(np.arange(tile), np.arange(tile)[::-1]) + 0.5
    sums = np.zeros(total)
    for start in starts:
        sums[start : start + tile] += taper
    return [Span(n, (taper / sums[n : n + tile]).astype(np.float32)) for n in starts]


def tiled_logits(
    frame: Frame, size: Size, card: Card, run: Callable[[list[Frame]], Iterator[Logits]]
) -> Logits:
    """Return a frame's logits. `run` gives those of each tile, of at most `size`."""
    total, stride = card.logits_size(frame.size), card.output_stride
    places = [*product(*map(spans, total, card.logits_size(size)))]

    def tile(down: Span, across: Span) -> Frame:
        top, left = down.start * stride, across.start * stride
        height, width = min(size[0], frame.size[0] - top), min(size[1], frame.size[1] - left)
        return frame.crop(top, left, (height, width))

    tiles = [tile(*place) for place in places]
    blended = np.zeros((len(card.classes), *total), np.float32)
    for logits, (down, across) in zip(run(tiles), places, strict=True):
        weights = down.weights[:, None] * across.weights
        height, width = weights.shape
        part = blended[:, down.start : down.start + height, across.start : across.start + width]
        part += logits[:, :height, :width] * weights
    return blended
