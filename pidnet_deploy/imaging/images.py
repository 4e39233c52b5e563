"""Turning what users pass into uint8 HWC arrays, and drawing masks."""

import io
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from pidnet_deploy.artifacts.card import Colour
from pidnet_deploy.core.errors import PidnetError, summary
from pidnet_deploy.core.files import PathLike, as_path
from pidnet_deploy.core.limits import MAX_PIXELS, check_size

Pixels = NDArray[np.uint8]  # (height, width, 3)
Mask = NDArray[np.uint8]  # (height, width)
ImageLike = PathLike | Image.Image | NDArray[np.uint8]

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "GIF")
# Pillow raises the last three on damaged EXIF data.
_DECODING_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    LookupError,
    TypeError,
    struct.error,
)


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image file, and name it in any error that decoding raises."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            check_size(image.height, image.width, str(path))
            yield image
    except UnidentifiedImageError as error:
        raise PidnetError(f"{path} is not an image ({', '.join(_FORMATS)})") from error
    except Image.DecompressionBombError as error:
        raise PidnetError(f"{path} is past the limit of {MAX_PIXELS:,} pixels") from error
    except _DECODING_ERRORS as error:
        reason = getattr(error, "strerror", None) or summary(error)
        raise PidnetError(f"cannot read the image {path}: {reason}") from error


def to_pixels(image: ImageLike) -> Pixels:
    """Return a contiguous three-channel array, with no copy where `image` already is one."""
    if isinstance(image, str | os.PathLike):
        with open_image(as_path(image, "the image")) as file:
            ImageOps.exif_transpose(file, in_place=True)
            return _from_pillow(file, str(image))
    if isinstance(image, Image.Image):
        check_size(image.height, image.width, "the image")
        try:
            return _from_pillow(ImageOps.exif_transpose(image), "the image")
        except _DECODING_ERRORS as error:
            raise PidnetError(f"cannot read the image: {summary(error)}") from error
    if isinstance(image, np.ndarray):
        return _from_array(image)
    raise PidnetError(f"pass a path, a PIL image or a uint8 array, not {type(image).__name__}")


def _from_pillow(image: Image.Image, what: str) -> Pixels:
    if image.mode in ("I", "F"):
        raise PidnetError(f"{what} has 32-bit pixels, whose range is unknown; save it as 8-bit")
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips instead of scaling
        return _from_array((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _from_array(array: NDArray[np.uint8]) -> Pixels:
    if array.dtype != np.uint8:
        raise PidnetError(
            f"the image is {array.dtype}; pass uint8 pixels from 0 to 255, not normalised"
        )
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4):
        channels_first = array.ndim == 3 and array.shape[0] in (1, 3, 4)
        fix = ": use image.transpose(1, 2, 0)" if channels_first else ""
        raise PidnetError(f"the image's shape is {array.shape}; pass (height, width, 3){fix}")
    check_size(array.shape[0], array.shape[1], "the image")
    return np.ascontiguousarray(array.repeat(3, 2) if array.shape[2] == 1 else array[..., :3])


def palette_image(mask: Mask, palette: Sequence[Colour]) -> Image.Image:
    """Return the class ids as an image that shows them in colour."""
    image = Image.fromarray(mask)
    image.putpalette([value for colour in palette for value in colour])
    return image


def encode_image(image: Image.Image, kind: str, **options: Any) -> bytes:
    """Return an image file's bytes. Saving straight to disk, Pillow can miss that it is full."""
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
