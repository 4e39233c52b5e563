"""Making an annotation upright, as its photo is once its EXIF orientation has been applied."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from pidnet_deploy.artifacts.card import Size, format_size
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.imaging.images import open_image


class Photo(NamedTuple):
    """What an image file's header says."""

    path: Path
    size: Size  # once it is upright
    orientation: int  # EXIF's: 1 is upright, 2 to 4 are flipped, and 5 to 8 also transposed

    @classmethod
    def read(cls, path: Path) -> "Photo":
        """Read the header."""
        with open_image(path) as image:
            orientation, (width, height) = exif_orientation(image), image.size
            swapped = orientation > 4 and not opens_upright(image)
        return cls(path, (width, height) if swapped else (height, width), orientation)

    def check_fits(self, size: Size, what: str) -> None:
        """Refuse an annotation that has the size of neither the upright nor the stored photo."""
        if size != self.size and (self.orientation <= 4 or size[::-1] != self.size):
            raise PidnetError(
                f"{what} is {format_size(size)}, and its image is {format_size(self.size)}"
                f" ({self.path})"
            )

    def fit(self, values: NDArray[Any], what: str) -> NDArray[Any]:
        """Turn an annotation if only the stored photo has its size."""
        self.check_fits((values.shape[0], values.shape[1]), what)
        return values if values.shape == self.size else upright(values, self.orientation)


def opens_upright(image: Image.Image) -> bool:
    """Say whether Pillow applies the orientation by itself."""
    return image.format == "TIFF"


def exif_orientation(image: Image.Image) -> int:
    """Return the orientation of an image that has not been loaded yet."""
    if image.format == "PNG" and "exif" not in image.info:
        return 1  # `getexif` would decode all of it
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def upright(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Apply an EXIF orientation."""
    if orientation > 4:
        values = values.T
    axes = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(orientation, ())
    return np.flip(values, axes)
