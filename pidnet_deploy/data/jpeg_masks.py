"""Recovering the labels of a mask that was saved as a JPEG, whose values are only near them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.data.raster import GREY, Raster

_LEAST_DISTANCE = 48  # between two classes' values; JPEG's errors are well below half of this
_PATCH = 5  # pixels a side; a larger patch of odd values is no blurred edge


def snap(raster: Raster, known: Sequence[int], by_colour: bool, path: Path) -> NDArray[Any]:
    """Replace each value by the nearest known one. Refuse a mask for which that is a guess."""
    advice = "save the masks as PNG, or pass --classes with each class's value or colour"
    values = np.array(known, np.int64)
    targets = _channels(values if by_colour else values * GREY)
    apart = np.abs(targets[:, None] - targets).max(2) + 255 * np.eye(len(known), dtype=np.int16)
    if apart.min() < _LEAST_DISTANCE:
        raise PidnetError(f"the mask {path} is a JPEG, which blurs values this close; {advice}")
    pixels = _channels(raster.colours(raster.values))
    distances = np.stack([np.abs(pixels - target).max(-1) for target in targets])
    error = distances.min(0)
    nearest = distances.argmin(0)
    faint = nearest.min() == nearest.max() and error.min() < error.max()  # such as ids 0, 1 and 2
    if faint or _has_patch(error > apart.min() // 4):
        raise PidnetError(f"the mask {path} is a JPEG with values that are no class's; {advice}")
    return values[nearest]


def _channels(colours: NDArray[Any]) -> NDArray[np.int16]:
    return np.stack([colours >> 16, colours >> 8 & 255, colours & 255], -1).astype(np.int16)


def _has_patch(marked: NDArray[np.bool_]) -> bool:
    for _ in range(_PATCH - 1):
        marked = marked[1:, 1:] & marked[:-1, 1:] & marked[1:, :-1] & marked[:-1, :-1]
    return bool(marked.any())
