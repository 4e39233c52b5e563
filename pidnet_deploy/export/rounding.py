"""Rounding conv weights so that their errors cancel.

Neighbouring pixels are alike, and inputs after a ReLU are positive. So what harms an output is the
sum of the errors over a 3x3 kernel, and over a whole filter, far more than any single error.
Moving a few weights to their second-nearest step keeps both sums within half a step, and needs no
data (Guo et al., "SQuant", 2022).
"""

import numpy as np
from numpy.typing import NDArray

LARGEST_STEP = 64


def round_weights(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return OIHW weights that lie on each filter's grid, and keep its largest magnitude."""
    kernels = weights.reshape(*weights.shape[:2], -1).astype(np.float64)
    scale = np.maximum(np.abs(kernels).max((1, 2), keepdims=True), 1e-30) / LARGEST_STEP
    exact = kernels / scale
    steps = np.rint(exact)
    steps += _corrections(exact - steps)

    # To cancel a filter's sum too, each kernel may move one more weight, towards its own error.
    errors = exact - steps
    remaining = errors.sum(2)
    taps = (errors * np.sign(remaining)[..., None]).argmax(2)[..., None]
    moved = np.take_along_axis(steps, taps, 2) + _corrections(remaining)[..., None]
    np.put_along_axis(steps, taps, moved, 2)
    return (steps * scale).astype(np.float32).reshape(weights.shape)


def _corrections(errors: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return steps of +1 or -1, at the largest errors, that cancel the last axis's sum."""
    total = np.rint(errors.sum(-1, keepdims=True))
    rank = np.argsort(np.argsort(-errors * np.sign(total), -1), -1)
    return np.sign(total) * (rank < np.abs(total))
