"""The winning class's probability at each pixel: the softmax of the upsampled logits."""

from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.images import Mask
from pidnet_deploy.imaging.jit import kernel
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.reference import Logits, Taps, logit_taps

_PIXELS_PER_THREAD = 2**16


def confidence(
    logits: Logits, placement: Placement, align_corners: bool, threads: int = 1
) -> NDArray[np.float32]:
    """Return it at the image's size, from (classes, height, width) logits."""
    rows, columns = (logit_taps(placement, n, logits.shape[1 + n], align_corners) for n in (0, 1))
    out, planes = np.empty(placement.image, np.float32), np.array(logits, np.float32, order="C")

    def fill(part: int, parts: int) -> None:
        band = slice(len(out) * part // parts, len(out) * (part + 1) // parts)
        taps = Taps(rows.first[band], rows.second[band], rows.weight[band])
        _confidence(planes, taps, columns, out[band])

    most = max(min(threads, out.size // _PIXELS_PER_THREAD), 1)
    with closing(Workers(most)) as workers:  # a result may outlive its Segmenter's threads
        workers.run(fill)
    return out


@kernel
def class_sums(mask: Mask, values: NDArray[np.float32], classes: int) -> NDArray[np.float64]:
    """Sum the values of each class's pixels. `numpy.bincount` would first widen both arrays."""
    sums = np.zeros((4, classes))  # neighbours add to separate rows, so they need not wait
    for y in range(len(mask)):
        for x in range(mask.shape[1]):
            sums[x & 3, mask[y, x]] += values[y, x]
    return np.add(sums[0] + sums[1], sums[2] + sums[3])


@kernel
def _confidence(logits: Logits, rows: Taps, columns: Taps, out: NDArray[np.float32]) -> None:
    one, width = np.float32(1), out.shape[1]
    widened = np.empty((2, len(logits), width), np.float32)  # two rows of logits, by parity
    held, best = np.full(2, -1), np.empty(width, np.float32)
    for y in range(len(out)):
        for row in (rows.first[y], rows.second[y]):
            if held[row & 1] != row:
                held[row & 1] = row
                for c in range(len(logits)):
                    source, target = logits[c, row], widened[row & 1, c]
                    for x in range(width):
                        left = source[np.uintp(columns.first[x])]
                        right = source[np.uintp(columns.second[x])]
                        target[x] = left + columns.weight[x] * (right - left)
        upper, lower = widened[rows.first[y] & 1], widened[rows.second[y] & 1]
        down, total = rows.weight[y], out[y]
        best.fill(-np.inf)
        total.fill(0)
        for c in range(len(logits)):
            a, b = upper[c], lower[c]
            for x in range(width):
                value = a[x] + down * (b[x] - a[x])
                best[x] = value if value > best[x] else best[x]
        for c in range(len(logits)):
            a, b = upper[c], lower[c]
            for x in range(width):
                # Unlike a call of exp, this is vectorised: exp(t) ** 16, by a series in t.
                t = (a[x] + down * (b[x] - a[x]) - best[x]) * np.float32(1 / 16)
                t = t if t > -one else -one
                e = np.float32(1 / 6) + t * (np.float32(1 / 24) + t * np.float32(1 / 120))
                e = one + t * (one + t * (np.float32(1 / 2) + t * e))
                for _ in range(4):
                    e *= e
                total[x] += e
        for x in range(width):
            total[x] = one / total[x]
