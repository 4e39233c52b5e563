"""Checking that a graph's mask or probabilities follow from its logits."""

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.kernels import reference


def follows_from_logits(output: NDArray[np.generic], logits: reference.Logits) -> bool:
    """Say whether each pixel's class has the top score, to within rounding."""
    mask = output if output.ndim == 2 else output.argmax(0)
    best = np.full(mask.shape, -np.inf, np.float32)
    chosen = best.copy()
    for index, plane in enumerate(logits):
        scores = reference.bilinear(plane, mask.shape, align_corners=True)
        np.maximum(best, scores, out=best)
        np.copyto(chosen, scores, where=mask == index)
    return bool((best - chosen).max() <= 1e-3 * max(1, np.abs(logits).max()))
