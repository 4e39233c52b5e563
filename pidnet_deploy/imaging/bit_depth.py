"""Images with more than eight bits a sample, which the network gets as their top eight."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pidnet_deploy.core.errors import PidnetError

WIDE_COLOUR_MODES = "RGB", "RGBA", "RGBX"  # which Pillow also gives to 16-bit colour
_AMBIGUOUS_BELOW, _WHITE = 2**14, 2**16 - 1
_GREY_AND_ALPHA = "LA;16B"
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


def check_bits(bits: object) -> None:
    """Validate a `bits` argument, which may be None."""
    if bits is not None and not (isinstance(bits, int | np.integer) and 8 <= int(bits) <= 16):
        raise PidnetError(f"bits must be from 8 to 16, not {bits!r}")


def to_eight_bits(values: NDArray[Any], bits: int | None, what: str) -> NDArray[np.uint8]:
    """Scale 16-bit samples. With no `bits`, they must be too bright to have 14 or fewer.

    A sample of 65,535 is a hot pixel or no data at any depth, so it is white and proves nothing.
    """
    if (largest := int(values.max())) == _WHITE:
        largest = int(values.max(where=values < _WHITE, initial=0))
    if bits is None and 0 < largest < _AMBIGUOUS_BELOW:
        raise PidnetError(
            f"{what} has 16-bit samples of up to {largest:,}, so it may hold 10-, 12- or 14-bit"
            " data; pass the camera's depth as --bits N, or Segmenter(..., bits=N), or 16 if the"
            " image is only dark"
        )
    if bits is not None and largest >> bits:
        raise PidnetError(
            f"{what} has a sample of {largest:,}, which {bits} bits cannot hold; pass the camera's"
            " depth as bits, or 16 if its data is in the top bits"
        )
    out = np.empty(values.shape, np.uint8)
    np.right_shift(values, int(bits or 16) - 8, out=out, casting="unsafe")  # white stays 255
    return out


def check_top_bytes(pixels: NDArray[np.uint8], bits: int | None, certain: bool) -> None:
    """Refuse a decoded PIL image that is too dark to be anything but the top bytes of deeper data.

    With `certain`, its file had 16-bit colour. Otherwise only `bits` suggests that it had.
    """
    if bits == 16 or not (certain or bits):
        return
    largest = int((pixels + 1).max()) - 1  # white wraps to 0, far faster than a masked maximum
    if (certain and bits) or 0 < largest << 8 <= (2 ** int(bits) if bits else _AMBIGUOUS_BELOW):
        raise PidnetError(
            "Pillow keeps only the top byte of 16-bit colour, and this PIL image seems to have lost"
            " the rest; pass its file's path or a uint16 array, or a uint8 array if it is only dark"
        )


def proves_16_bits(values: NDArray[Any]) -> bool:
    """Say whether a sample is too bright for 14 bits."""
    return bool(((values >= _AMBIGUOUS_BELOW) & (values < _WHITE)).any())


def is_scaled_by_header(image: Image.Image) -> bool:
    """Say whether this is a PGM that states its depth, which Pillow then scales to 16 bits."""
    tiles = getattr(image, "tile", None) or []
    return any(tile[0] in ("ppm", "ppm_plain") and tile[3][-1] != _WHITE for tile in tiles)


def has_wide_colour(image: Image.Image) -> bool:
    """Say whether an image that is not yet decoded has 16-bit colour, or 16-bit grey and alpha."""
    tiles = getattr(image, "tile", None) or []
    return image.mode in WIDE_COLOUR_MODES and any(
        _raw_mode(tile).endswith(tuple(_OTHER_BYTE)) for tile in tiles
    )


def wide_colour(
    reopen: Callable[[], AbstractContextManager[Image.Image]],
    upright: Callable[[Image.Image], Image.Image],
) -> NDArray[np.uint16]:
    """Decode such an image. Pillow keeps one byte of a sample, so it is asked for each in turn."""
    halves = []
    for low in (False, True):
        with reopen() as image:
            file: Any = image
            channels = [0, 0, 0] if _raw_mode(file.tile[0]) == _GREY_AND_ALPHA else [0, 1, 2]
            file.tile = [_with_raw_mode(tile, low) for tile in file.tile]
            halves.append(np.asarray(upright(image)).take(channels, 2).astype(np.uint16))
    return np.bitwise_or(halves[0] << 8, halves[1])


def _raw_mode(tile: Any) -> str:
    decoder, _, _, arguments = tile
    if decoder == "ppm":  # which would scale by the largest value that the header allows
        return "RGB;16B" if arguments[-1] == _WHITE else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _with_raw_mode(tile: Any, low: bool) -> Any:
    (decoder, extent, offset, arguments), mode = tile, _raw_mode(tile)
    if low:  # grey and alpha have no other byte order, but as ARGB their second byte is red
        mode = "ARGB" if mode == _GREY_AND_ALPHA else mode[:-3] + _OTHER_BYTE[mode[-3:]]
    if decoder == "ppm":
        decoder, arguments = "raw", mode
    arguments = (mode, *arguments[1:]) if isinstance(arguments, tuple) else mode
    return getattr(tile, "_make", tuple)((decoder, extent, offset, arguments))
