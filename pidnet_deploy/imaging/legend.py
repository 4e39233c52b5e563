"""A legend drawn in the corner of an overlay."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pidnet_deploy.artifacts.card import Colour
from pidnet_deploy.imaging.images import Pixels

MAX_ROWS = 24
_MAX_LETTERS = 24


def draw_legend(picture: Pixels, entries: Sequence[tuple[str, Colour]]) -> None:
    """Draw each name beside its colour, at the top left."""
    legend = _legend(tuple(entries), max(len(picture) // (MAX_ROWS + 8), 11))
    height, width = np.minimum(picture.shape[:2], legend.shape[:2])
    picture[:height, :width] = legend[:height, :width]


@lru_cache(maxsize=4)
def _legend(entries: tuple[tuple[str, Colour], ...], row: int) -> Pixels:
    font, gap = ImageFont.load_default(0.8 * row), row // 5
    names = [name[:_MAX_LETTERS] for name, _ in entries]
    width = round(max(map(font.getlength, names))) + row + 3 * gap
    image = Image.new("RGB", (width, row * len(entries) + gap), "white")
    draw = ImageDraw.Draw(image)
    for index, (name, (_, colour)) in enumerate(zip(names, entries, strict=True)):
        top = index * row + gap
        draw.rectangle((gap, top, row, top + row - gap - 1), colour, "black")
        draw.text((row + 2 * gap, top + (row - gap) // 2), name, "black", font, "lm")
    return np.asarray(image)
