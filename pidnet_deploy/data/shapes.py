"""Drawing polygons and RLE masks by COCO's rule: a shape has the pixels whose centres it holds."""

import math
import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.data.raster import Raster

_FARTHEST = 4  # times the image's size; a polygon that reaches further has other coordinates
_NEAR_EDGE = 0.51  # pixels
_NOTHING = np.zeros((0, 0), bool)


class ShapeError(ValueError):
    """A shape is malformed. The format's reader adds the file's name."""


class Patch(NamedTuple):
    """One object's pixels, in a box of the image."""

    name: str | None  # of its class; None is void
    top: int
    left: int
    inside: NDArray[np.bool_]


def polygon_patch(name: str | None, polygons: Iterable[Sequence[float]], size: Size) -> Patch:
    """Fill the union of polygons, each given as x, y, x, y and so on in pixels."""
    parts = [part for part in polygons if len(part) >= 6]  # fewer points enclose nothing
    if any(len(part) % 2 for part in parts):
        raise ShapeError("a polygon has an odd number of coordinates")
    if not parts:
        return Patch(name, 0, 0, _NOTHING)
    every = np.concatenate(parts).reshape(-1, 2).T.copy()  # a row of x, and a row of y
    (left, top), (right, bottom) = every.min(1).tolist(), every.max(1).tolist()
    if not all(abs(value) <= _FARTHEST * max(size) for value in (left, top, right, bottom)):
        raise ShapeError("a polygon lies far outside its image")
    # Some tools keep corners between the centres of the outermost pixels, and mean the edge.
    for row, least, most, side in (
        (every[0], left, right, size[1]),
        (every[1], top, bottom, size[0]),
    ):
        if least <= _NEAR_EDGE:
            row[(row > 0) & (row <= _NEAR_EDGE)] = 0
        if most >= side - _NEAR_EDGE:
            row[(row < side) & (row >= side - _NEAR_EDGE)] = side
    # Only its own box is drawn, which takes a fraction of the whole image's time.
    left, top = max(math.floor(left), 0), max(math.floor(top), 0)
    width, height = min(math.ceil(right), size[1]) - left, min(math.ceil(bottom), size[0]) - top
    if min(width, height) <= 0:
        return Patch(name, 0, 0, _NOTHING)
    flat, ends = (every.T - (left, top)).ravel().tolist(), [0, *accumulate(map(len, parts))]
    runs = _library().frPyObjects([flat[a:b] for a, b in pairwise(ends)], height, width)
    pixels = _library().decode(runs[0] if len(runs) == 1 else _library().merge(runs))
    return Patch(name, top, left, pixels.view(bool))


def run_length_patch(name: str | None, counts: Sequence[int] | str, size: Size) -> Patch:
    """Decode COCO's RLE, as numbers or as a string. Its runs go down the columns."""
    if isinstance(counts, str):
        runs: Any = {"size": [*size], "counts": counts}
        try:
            pixels = _library().decode(runs)
        except ValueError as error:
            raise ShapeError("an RLE mask is longer than its image") from error
        if pixels.max() > 1 or np.count_nonzero(pixels) != _library().area(runs):
            raise ShapeError("an RLE mask does not fill its image")
        return Patch(name, 0, 0, pixels.view(bool))
    if min(counts, default=0) < 0 or sum(counts) != math.prod(size):
        raise ShapeError("an RLE mask does not have its image's number of pixels")
    return Patch(
        name, 0, 0, np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(size[::-1]).T
    )


def smallest_last(patches: Iterable[Patch]) -> list[Patch]:
    """Order objects so that a small one is drawn over a large one, which would hide it."""
    return sorted(patches, key=lambda patch: -np.count_nonzero(patch.inside))


def paint(patches: Sequence[Patch], size: Size, unannotated: str) -> Raster:
    """Draw objects in this order. What none of them covers gets the class `unannotated`."""
    names = {
        name: n for n, name in enumerate(dict.fromkeys([unannotated, *(p.name for p in patches)]))
    }
    values = np.zeros(size, np.min_scalar_type(len(names)), order="F")  # as the patches are
    for name, top, left, inside in patches:
        box = values[top : top + inside.shape[0], left : left + inside.shape[1]]
        np.copyto(box, names[name], where=inside, casting="unsafe")
    return Raster(values, names=[*names])


@cache
def _library() -> Any:
    """Import pycocotools, whose decoder warns of its own use of NumPy on every call."""
    warnings.filterwarnings("ignore", "__array__", DeprecationWarning, "pycocotools")
    return import_module("pycocotools.mask")
