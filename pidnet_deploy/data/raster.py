"""An annotation's pixels, before they are matched with any classes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Colour

GREY = 0x010101  # times a level of grey, this is its colour


class Raster(NamedTuple):
    """A value for each pixel: an id, a level of grey, a colour, or an index into `names`."""

    values: NDArray[Any]
    coloured: bool = False  # the values are colours, as 0xRRGGBB
    palette: NDArray[np.int32] | None = None  # the colour of each value
    names: Sequence[str | None] | None = None  # the class of each value; None is void
    lossy: bool = False  # it was a JPEG

    def present(self) -> NDArray[np.intp]:
        """Return the distinct values. Only the first pixel of each run needs to be looked at."""
        flat = self.values.ravel("K")
        return np.union1d(flat[1:][flat[1:] != flat[:-1]], flat[:1]).astype(np.intp)

    def colours(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the colours in which an image viewer shows these values."""
        if self.palette is not None:
            return self.palette[values]
        return values if self.coloured else values.astype(np.int64) * GREY


def packed(colour: Colour) -> int:
    """Return a colour as 0xRRGGBB."""
    return int.from_bytes(bytes(colour), "big")


def describe_colour(value: int) -> str:
    """Write 0xRRGGBB as users type it."""
    return ",".join(map(str, int(value).to_bytes(3, "big")))
