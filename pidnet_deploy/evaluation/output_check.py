"""Checking that a graph's mask or probabilities follow from its logits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.imaging import reference


def follows_from_logits(
    output: NDArray[Any], logits: reference.Logits, align_corners: bool
) -> bool:
    """Say whether a mask or probabilities are those of the upsampled logits, within rounding."""
    size = output.shape[-2], output.shape[-1]
    planes = (reference.bilinear(plane, size, align_corners=align_corners) for plane in logits)
    tolerance = 1e-3 * max(1, np.abs(logits).max())
    if output.ndim == 2:
        best = np.full(size, -np.inf, np.float32)
        chosen = best.copy()
        for index, scores in enumerate(planes):
            np.maximum(best, scores, out=best)
            np.copyto(chosen, scores, where=output == index)
        return bool((best - chosen).max() <= tolerance)
    expected = np.stack([*planes])
    np.exp(expected - expected.max(0), out=expected)
    expected /= expected.sum(0)
    return bool(np.abs(expected - output).max() <= tolerance)
