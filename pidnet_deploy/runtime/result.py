"""What a prediction returns."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.imaging.images import Mask, Pixels

_ROW_STEP = 16


def sample_rows(image: Pixels) -> Pixels:
    """Copy a few rows of an image, to detect later whether its array has been overwritten.

    Copying all of a large frame would take as long as a fast engine does.
    """
    return image[(min(len(image), _ROW_STEP) - 1) // 2 :: _ROW_STEP].copy()


@dataclass(frozen=True, eq=False)
class Result:
    """One image's mask. Later calls never change it."""

    mask: Mask  # class ids, at the image's own height and width
    image: Pixels = field(repr=False)  # `predict` keeps the caller's array here, not a copy
    card: Card = field(repr=False)
    bgr: bool = False
    sampled_rows: Pixels | None = field(default=None, repr=False)  # of that array, as it was

    @property
    def classes(self) -> tuple[str, ...]:
        """Return the name of each id."""
        return self.card.classes

    def colours(self) -> Pixels:
        """Return the mask in the palette's colours, in the image's channel order."""
        return self._palette().take(self.mask, 0)

    def overlay(self, alpha: float = 0.5) -> Pixels:
        """Return the image with the colours laid over it, in the image's channel order."""
        if not (isinstance(alpha, float | int | np.number) and 0 <= alpha <= 1):
            raise PidnetError(f"alpha must be from 0 to 1, not {alpha}")
        rows = self.sampled_rows
        if rows is not None and not np.array_equal(rows, sample_rows(self.image)):
            raise PidnetError(
                "the array that was passed to predict() has changed, so the overlay would show"
                " another frame; call overlay() before changing it, or pass predict() a copy"
            )
        from pidnet_deploy.imaging.blend import blend

        return blend(self.image, self.mask, self._palette(), float(alpha))

    def _palette(self) -> NDArray[np.uint8]:
        if not isinstance(self.mask, np.ndarray):
            raise PidnetError("this result is on the GPU; colour it there with card.palette")
        palette = np.array(self.card.palette, np.uint8)
        return palette[:, ::-1] if self.bgr else palette
