"""Small JPEG pictures of images and masks, for the pages."""

import base64
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pidnet_deploy.artifacts.card import Colour
from pidnet_deploy.data.labels import Labels
from pidnet_deploy.imaging.images import Mask, Pixels, encode_image
from pidnet_deploy.report.markup import Child, Markup, tag

_LONGEST_SIDE = 640
_RED = 255, 40, 40
_VOID_STRIPE = 4  # pixels


class Thumbnail:
    """An image at the size for a page. Each method returns a JPEG file."""

    def __init__(self, pixels: Pixels) -> None:
        height, width = pixels.shape[:2]
        scale = min(_LONGEST_SIDE / max(height, width), 1)
        self._size = max(round(width * scale), 1), max(round(height * scale), 1)
        self._image = Image.fromarray(pixels).resize(self._size, Image.Resampling.BOX)

    def plain(self) -> bytes:
        """Return the image itself."""
        return _jpeg(np.asarray(self._image))

    def overlay(self, ids: Mask | Labels, palette: Sequence[Colour]) -> bytes:
        """Blend the classes' colours in. Void is striped."""
        small = Image.fromarray(ids.astype(np.int32)).resize(self._size, Image.Resampling.NEAREST)
        values = np.asarray(small)
        colours = np.array(palette, np.uint16)[values]
        stripes = np.indices(values.shape).sum(0) // _VOID_STRIPE % 2 * 255
        colours[values < 0] = stripes[values < 0, None]
        return _jpeg(((np.asarray(self._image) + colours) // 2).astype(np.uint8))

    def marked(self, spots: NDArray[np.bool_]) -> bytes:
        """Show some pixels in red, on grey. Shrinking loses none of them."""
        pixels = np.asarray(self._image.convert("L").convert("RGB")) // 2
        small = Image.fromarray(spots.astype(np.float32)).resize(self._size, Image.Resampling.BOX)
        pixels[np.asarray(small) > 0] = _RED
        return _jpeg(pixels)


def picture_row(title: str, pictures: Mapping[str, bytes]) -> Child:
    """Return a heading over JPEG files, each with its caption."""

    def figure(caption: str, jpeg: bytes) -> Markup:
        source = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
        return tag("figure", tag("img", src=source, alt=caption), tag("figcaption", caption))

    return tag("h3", title), tag("div", (figure(*p) for p in pictures.items()), class_="pictures")


def swatch(name: str, colour: Colour) -> Child:
    """Return a class's name after its colour."""
    return tag("i", style=f"background:rgb{tuple(colour)}", class_="swatch"), name


def legend(names: Sequence[str], palette: Sequence[Colour]) -> Markup:
    """Return the key to the overlays."""
    entries = [tag("span", swatch(*pair)) for pair in zip(names, palette, strict=True)]
    return tag("p", entries, tag("span", tag("i", class_="swatch void"), "void"), class_="legend")


def _jpeg(pixels: Pixels) -> bytes:
    return encode_image(Image.fromarray(pixels), "JPEG", quality=88, subsampling=0)
