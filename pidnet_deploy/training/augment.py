"""Random scale, crop, flip, colour and paste. Only the part of an image that is kept is resized."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import UNSET
from numpy.typing import NDArray
from PIL import Image

from pidnet_deploy.artifacts.card import Card, Size
from pidnet_deploy.data.labels import VOID, Labels
from pidnet_deploy.imaging.edges import edge_labels
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.imaging.reference import taps
from pidnet_deploy.training.recipe import Recipe

_GREY = 114


class Example(NamedTuple):
    """A training image, with its targets."""

    pixels: Pixels
    labels: Labels
    features: NDArray[np.floating] | None = None  # a teacher's, on a coarser grid
    scale: float = 1.0  # around which it is scaled at random


class Crop(NamedTuple):
    """An augmented example. Where the image does not fill the crop, the labels are void."""

    pixels: Pixels
    labels: Labels
    edges: NDArray[np.uint8]
    features: NDArray[np.float32]  # at the logits' size; with no channels if there is no teacher


def augment(
    example: Example,
    size: Size,
    card: Card,
    recipe: Recipe,
    rng: np.random.Generator,
    donor: Example | None = None,
    rare: Sequence[int] = (),
) -> Crop:
    """Return a random crop, with the `donor` image's pixels of the rare classes pasted on it."""
    scale, height = rng.uniform(*recipe.scales), rng.random()
    sides = zip(size, card.logits_size(size), strict=True)
    cells = [_cell_centres(side, count, card.align_corners) for side, count in sides]
    crop = _random_crop(example, size, cells, scale, height, recipe, rng)
    if donor is None:
        return crop
    # At the same scale and height, so that people stand on the ground and signs hang above it.
    other = _random_crop(donor, size, cells, scale, height, recipe, rng)
    pasted = np.isin(other.labels, rare)
    coarse = pasted[np.ix_(*cells)]
    return Crop(
        np.where(pasted[..., None], other.pixels, crop.pixels),
        np.where(pasted, other.labels, crop.labels),
        np.where(pasted, other.edges, crop.edges) | edge_labels(pasted.view(np.uint8)),
        np.where(coarse[..., None], other.features, crop.features),
    )


def _random_crop(
    example: Example,
    size: Size,
    cells: Sequence[NDArray[np.intp]],
    scale: float,
    height: float,
    recipe: Recipe,
    rng: np.random.Generator,
) -> Crop:
    image, labels, features, _ = example
    scale *= example.scale
    edges = edge_labels(labels.astype(np.uint8), recipe.losses.edge_margin)
    rows, top, bottom = _window(labels.shape[0], scale, size[0], height)
    columns, left, right = _window(labels.shape[1], scale, size[1], rng.random())
    inside = np.s_[: len(rows), : len(columns)]
    pixels = np.full((*size, 3), _GREY if recipe.padding is UNSET else recipe.padding, np.uint8)
    box = left, top, right, bottom
    pixels[inside] = _resized(image, (len(rows), len(columns)), box, recipe, rng)
    ids, near = np.full(size, VOID, np.int16), np.zeros(size, np.uint8)
    ids[inside], near[inside] = labels[rows][:, columns], edges[rows][:, columns]

    coarse = np.zeros((len(cells[0]), len(cells[1]), 0), np.float32)
    if features is not None:
        coarse = features.astype(np.float32)
        for axis, sources in enumerate((rows, columns)):
            every = taps(features.shape[axis], labels.shape[axis], align_corners=False)
            under = sources.take(cells[axis], mode="clip")
            first, second, share = every[0][under], every[1][under], every[2][under]
            blend = coarse[first] + share[:, None, None] * (coarse[second] - coarse[first])
            coarse = blend.swapaxes(0, 1)
    crop = Crop(pixels, ids, near, coarse)
    return Crop(*(part[:, ::-1] for part in crop)) if recipe.flip and rng.random() < 0.5 else crop  # type: ignore[arg-type]


def _cell_centres(side: int, count: int, align_corners: bool) -> NDArray[np.intp]:
    """Return the pixel under each of the `count` logits along one axis."""
    margin = 0 if align_corners else (side / count - 1) / 2
    return np.linspace(margin, side - 1 - margin, count).round().astype(np.intp)


def _window(
    length: int, scale: float, side: int, place: float
) -> tuple[NDArray[np.intp], float, float]:
    """Place a crop along one axis. Return each pixel's source index, and the crop's two ends."""
    count = min(side, max(int(length * scale), 1))
    extent = min(count / scale, length)
    start = place * (length - extent)
    centres = start + (np.arange(count) + 0.5) * (extent / count)
    return centres.astype(np.intp), start, min(start + extent, length)


def _resized(
    image: Pixels,
    size: Size,
    box: tuple[float, float, float, float],
    recipe: Recipe,
    rng: np.random.Generator,
) -> Pixels:
    picture = Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR, box)
    if amount := recipe.colour_jitter:
        brightness, contrast, saturation = rng.uniform(1 - amount, 1 + amount, 3)
        tint = rng.uniform(1 - amount / 4, 1 + amount / 4, (3, 1))
        mix = saturation * np.eye(3) + (1 - saturation) * np.array([0.299, 0.587, 0.114])
        shift = np.full((3, 1), (1 - contrast) * _GREY)
        matrix = brightness * tint * np.hstack([contrast * mix, shift])
        picture = picture.convert("RGB", tuple(matrix.ravel().tolist()))
    return np.asarray(picture)


def classifier_crop(image: Pixels, crop: Size, recipe: Recipe, rng: np.random.Generator) -> Pixels:
    """Return ImageNet's usual crop: 8% to 100% of the area, from 3:4 to 4:3."""
    height, width = image.shape[:2]
    area, ratio = rng.uniform(0.08, 1) * height * width, (4 / 3) ** rng.uniform(-1, 1)
    tall, wide = min(math.sqrt(area / ratio), height), min(math.sqrt(area * ratio), width)
    top, left = rng.uniform(0, height - tall), rng.uniform(0, width - wide)
    box = left, top, min(left + wide, width), min(top + tall, height)
    pixels = _resized(image, crop, box, recipe, rng)
    return pixels[:, ::-1] if recipe.flip and rng.random() < 0.5 else pixels


def centre_crop(image: Pixels, crop: Size) -> Pixels:
    """Return the middle seven eighths of an image's shorter side."""
    height, width = image.shape[:2]
    scale = 0.875 * min(height / crop[0], width / crop[1])
    top, left = (height - scale * crop[0]) / 2, (width - scale * crop[1]) / 2
    box = left, top, width - left, height - top
    return np.asarray(Image.fromarray(image).resize(crop[::-1], Image.Resampling.BILINEAR, box))
