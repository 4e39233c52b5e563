"""How far an engine's logits are from its baseline's."""

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.imaging.reference import Logits

_LEAST_SIDE = 4  # cells; a smaller map cannot show a shift
_LEAST_EXPLAINED = 0.25  # of the squared error


class LogitErrors:
    """Sums the differences over images.

    Adding one number to every class changes no mask, so each cell is measured from its median over
    the classes. Unlike the mean, that does not spread one class's error to the others.
    """

    def __init__(self, classes: int) -> None:
        self.images = 0
        self._errors, self._sizes = np.zeros(classes), np.zeros(classes)
        self._along_slope, self._slope = np.zeros(2), np.zeros(2)  # down, and across

    def add(self, engine: Logits, baseline: Logits) -> None:
        """Count one image's (classes, height, width) logits."""
        expected = _centred(baseline.astype(np.float64))
        error = _centred(engine.astype(np.float64) - baseline)
        self.images += 1
        self._errors += np.square(error).mean((1, 2))
        self._sizes += np.square(expected).mean((1, 2))
        for axis in (0, 1):
            if baseline.shape[1 + axis] >= _LEAST_SIDE:
                slope = np.gradient(expected, axis=1 + axis)
                self._along_slope[axis] += (error * slope).mean()
                self._slope[axis] += np.square(slope).mean()

    def relative(self) -> NDArray[np.float64]:
        """Return each class's root-mean-square error, as a share of a typical class's logits."""
        return np.sqrt(self._errors / max(float(np.median(self._sizes)), 1e-12))

    def shift(self) -> tuple[float, float]:
        """Return the cells by which the engine's logits lie down and to the right.

        A shifted map differs from the original by its slope times the shift, so this is the
        least-squares fit of the error to that slope. A fit that explains little is no shift.
        """
        # Maps that are flat to within rounding have no slope to fit.
        fits = -self._along_slope / (self._slope + 1e-6 * self._sizes.mean() + 1e-12)
        explained = (fits**2 * self._slope).sum() > _LEAST_EXPLAINED * self._errors.mean()
        return (float(fits[0]), float(fits[1])) if explained else (0.0, 0.0)


def _centred(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    return logits - np.median(logits, 0)
