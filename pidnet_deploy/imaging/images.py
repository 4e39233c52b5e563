"""Turning what users pass into uint8 HWC arrays, and drawing masks."""

import io
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from pidnet_deploy.artifacts.card import Colour
from pidnet_deploy.core.errors import PidnetError, summary
from pidnet_deploy.core.files import PathLike, as_path
from pidnet_deploy.core.limits import MAX_PIXELS, check_size
from pidnet_deploy.imaging import tiff
from pidnet_deploy.imaging.bit_depth import (
    WIDE_COLOUR_MODES,
    check_top_bytes,
    has_wide_colour,
    is_scaled_by_header,
    to_eight_bits,
    wide_colour,
)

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
def open_image(path: Path, data: bytes | None = None) -> Iterator[Image.Image]:
    """Open an image file, or its `data`, and name it in any error that decoding raises."""
    try:
        with _open(path) if data is None else Image.open(io.BytesIO(data)) as image:
            check_size(image.height, image.width, str(path))
            tiff.check_whole(image, path)
            yield image
    except UnidentifiedImageError as error:
        raise PidnetError(f"{path} is not an image ({', '.join(_FORMATS)})") from error
    except Image.DecompressionBombError as error:
        raise PidnetError(f"{path} is past the limit of {MAX_PIXELS:,} pixels") from error
    except _DECODING_ERRORS as error:
        reason = getattr(error, "strerror", None) or summary(error)
        raise PidnetError(f"cannot read the image {path}: {reason}") from error


def _open(path: Path) -> Image.Image:
    try:
        return Image.open(path, formats=_FORMATS)
    except UnidentifiedImageError:
        if not (path.is_file() and tiff.is_tiff(path)):
            raise
    return tiff.TiffHeader(path)


def to_pixels(image: ImageLike, bits: int | None = None) -> Pixels:
    """Return a contiguous three-channel array, with no copy where `image` already is one.

    `bits` is the depth of the data in 16-bit samples.
    """
    if isinstance(image, str | os.PathLike):
        return _from_file(as_path(image, "the image"), None, bits)
    if isinstance(image, Image.Image):
        check_size(image.height, image.width, "the image")
        try:
            return _from_users_pillow(image, bits)
        except _DECODING_ERRORS as error:
            raise PidnetError(f"cannot read the image: {summary(error)}") from error
    if isinstance(image, np.ndarray):
        return _from_array(image, bits)
    raise PidnetError(f"pass a path, a PIL image or a uint8 array, not {type(image).__name__}")


def _from_file(path: Path, data: bytes | None, bits: int | None) -> Pixels:
    with open_image(path, data) as file:
        if tiff.needs_tifffile(file):
            bands = tiff.read_bands(path, data)
            return _from_array(
                to_eight_bits(bands, bits, str(path)) if bands.itemsize == 2 else bands, None
            )
        tiff.report_extra_bands(tiff.band_count(file), path)
        bits = 16 if is_scaled_by_header(file) else bits
        if not has_wide_colour(file):
            return _from_pillow(_upright(file), bits, str(path))
    return to_eight_bits(wide_colour(partial(open_image, path, data), _upright), bits, str(path))


def _from_users_pillow(image: Image.Image, bits: int | None) -> Pixels:
    """Where Pillow would misread an image, read its file instead, if it is not yet decoded."""
    wide, undecoded = has_wide_colour(image), bool(getattr(image, "tile", None))
    misread = wide or is_scaled_by_header(image) or tiff.needs_tifffile(image)
    forgets_depth = bits and image.format in ("PNG", "PPM")  # once decoded, for the next call
    file = getattr(image, "fp", None) if undecoded and image.tell() == 0 else None
    if file and (misread or forgets_depth):
        file.seek(0)
        name = os.fsdecode(getattr(image, "filename", "")) or "<PIL image>"
        return _from_file(Path(name), file.read(), bits)
    upright = ImageOps.exif_transpose(image)
    upright.format = image.format
    pixels = _from_pillow(upright, bits, "the image")
    if image.mode in WIDE_COLOUR_MODES:
        depth = tiff.depth(image) or (16 if wide else 8 if undecoded else None)
        if depth != 8 and image.format in (None, "PNG", "PPM", "TIFF"):
            check_top_bytes(pixels, bits, certain=depth == 16)
    return pixels


def _upright(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _from_pillow(image: Image.Image, bits: int | None, what: str) -> Pixels:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return _from_array(to_eight_bits(np.asarray(image), bits, what), None)
    if image.mode in ("I", "F"):
        raise PidnetError(f"{what} has 32-bit pixels, whose range is unknown; save it as 8-bit")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _from_array(array: NDArray[Any], bits: int | None) -> Pixels:
    is_wide = array.dtype.kind == "u" and array.itemsize == 2
    if array.dtype != np.uint8 and not (is_wide and bits):
        advice = "or give its depth to Segmenter as bits=N" if is_wide else "not normalised"
        raise PidnetError(f"the image is {array.dtype}; pass uint8 pixels from 0 to 255, {advice}")
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4):
        channels_first = array.ndim == 3 and array.shape[0] in (1, 3, 4)
        fix = ": use image.transpose(1, 2, 0)" if channels_first else ""
        fix = fix or (', or format="yuyv"' if array.shape[2:] == (2,) else "")
        raise PidnetError(f"the image's shape is {array.shape}; pass (height, width, 3){fix}")
    check_size(array.shape[0], array.shape[1], "the image")
    array = to_eight_bits(array[..., :3], bits, "the image") if is_wide else array[..., :3]
    return np.ascontiguousarray(array.repeat(3, 2) if array.shape[2] == 1 else array)


def palette_image(mask: Mask, palette: Sequence[Colour]) -> Image.Image:
    """Return the class ids as an image that shows them in colour."""
    image = Image.fromarray(mask)
    image.putpalette([value for colour in palette for value in colour])
    return image


def encode_image(image: Image.Image, kind: str, **options: Any) -> bytes:
    """Return an image file's bytes. Saving straight to disk, Pillow can miss that it is full."""
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
