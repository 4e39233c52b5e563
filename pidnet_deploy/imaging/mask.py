"""Logits to a mask: bilinear upsampling and argmax, in one pass.

The full-size logits are never built. A cell is the set of output pixels between four logits.
Bilinear weights are convex, so a cell whose corners agree has that class throughout, and elsewhere
a class that loses to one other class at all four corners cannot win.
"""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.core.errors import CheckError
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.images import Mask
from pidnet_deploy.imaging.jit import kernel
from pidnet_deploy.imaging.reference import NOT_FINITE, Logits, taps

_PIXELS_PER_THREAD = 2**18


def decode_mask(logits: Logits, size: Size, align_corners: bool, workers: Workers) -> Mask:
    """Return the class of each pixel at `size`, from (classes, height, width) logits."""
    mask = np.empty(size, np.uint8)
    rows, down = _cells(logits.shape[1], size[0], align_corners)
    columns, across = _cells(logits.shape[2], size[1], align_corners)
    pixels = logits.transpose(1, 2, 0)
    not_finite = np.zeros(1, np.uint8)
    decode = partial(_decode, pixels, rows, down, columns, across, mask, not_finite)
    workers.run(decode, mask.size // _PIXELS_PER_THREAD)
    if not_finite[0]:
        raise CheckError(NOT_FINITE)
    return mask


def _cells(
    source: int, target: int, align_corners: bool
) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Return the first pixel of each cell along an axis, and each pixel's interpolation weight."""
    first, _, weight = taps(source, target, align_corners=align_corners)
    return np.searchsorted(first, np.arange(source + 1)), weight


@kernel
def _decode(
    logits: Logits,  # (height, width, classes), with any strides
    rows: NDArray[np.intp],
    down: NDArray[np.float32],
    columns: NDArray[np.intp],
    across: NDArray[np.float32],
    mask: Mask,
    not_finite: NDArray[np.uint8],
    part: int,
    parts: int,
) -> None:
    height, width, classes = logits.shape
    scores = np.empty((2, width + 1, classes), np.float32)  # two rows of logits, by parity
    winners = np.empty((2, width + 1), np.intp)
    candidates = np.empty(classes, np.intp)
    best = np.empty(mask.shape[1], np.float32)
    first = height * part // parts

    for y in range(first, height * (part + 1) // parts + 1):
        low = y & 1  # this row's place in `scores`; `high` is that of the row above
        for x in range(width + 1):  # the last row and column are repeated
            top, winner = np.float32(-np.inf), 0
            for c in range(classes):
                value = logits[min(y, height - 1), min(x, width - 1), c]
                scores[low, x, c] = value
                if value > top:
                    top, winner = value, c
                if not abs(value) < np.inf:
                    not_finite[0] = 1
            winners[low, x] = winner
        start, stop = rows[max(y - 1, 0)], rows[y]
        if y == first or start == stop:
            continue

        high = 1 - low
        line = mask[start]
        for x in range(width):
            for column in range(np.uintp(columns[x]), np.uintp(columns[x + 1])):
                line[column] = winners[high, x]
        for row in range(start + 1, stop):
            copy = mask[row]
            for n in range(len(line)):
                copy[n] = line[n]

        for x in range(width):
            corners = winners[high, x], winners[high, x + 1], winners[low, x], winners[low, x + 1]
            if corners[0] == corners[1] == corners[2] == corners[3]:
                continue
            count = 0
            for c in range(classes):
                beaten = False
                for other in corners:
                    beaten |= (
                        (scores[high, x, c] < scores[high, x, other])
                        & (scores[high, x + 1, c] < scores[high, x + 1, other])
                        & (scores[low, x, c] < scores[low, x, other])
                        & (scores[low, x + 1, c] < scores[low, x + 1, other])
                    )
                candidates[count] = c
                count += not beaten
            for row in range(start, stop):
                for n in range(count):
                    c = candidates[n]
                    left, right = scores[high, x, c], scores[high, x + 1, c]
                    left += down[row] * (scores[low, x, c] - left)
                    right += down[row] * (scores[low, x + 1, c] - right)
                    for column in range(np.uintp(columns[x]), np.uintp(columns[x + 1])):
                        value = left + across[column] * (right - left)
                        wins = (n == 0) | (value > best[column])
                        best[column] = value if wins else best[column]
                        mask[row, column] = c if wins else mask[row, column]
