"""Random scale, crop, flip and colour. Only the part of an image that is kept is resized."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pidnet_deploy.card import Size
from pidnet_deploy.data.labels import VOID, Labels
from pidnet_deploy.images import Pixels
from pidnet_deploy.kernels.edges import edge_labels
from pidnet_deploy.training.recipe import Recipe

_GREY = 114


def augment(
    image: Pixels, labels: Labels, crop: Size, recipe: Recipe, rng: np.random.Generator
) -> tuple[Pixels, Labels, NDArray[np.uint8]]:
    """Return a crop with its labels and edges. Where the image falls short, the labels are void."""
    edges = edge_labels(labels.astype(np.uint8), recipe.losses.edge_margin)
    scale = rng.uniform(*recipe.scales)
    (rows, top, bottom), (columns, left, right) = (
        _window(length, scale, side, rng) for length, side in zip(labels.shape, crop, strict=True)
    )
    inside = np.s_[: len(rows), : len(columns)]
    pixels = np.full((*crop, 3), _GREY, np.uint8)
    pixels[inside] = _resized(
        image, (len(rows), len(columns)), (left, top, right, bottom), recipe, rng
    )
    ids, near = np.full(crop, VOID, np.int16), np.zeros(crop, np.uint8)
    ids[inside], near[inside] = labels[rows][:, columns], edges[rows][:, columns]
    if recipe.flip and rng.random() < 0.5:
        return pixels[:, ::-1], ids[:, ::-1], near[:, ::-1]
    return pixels, ids, near


def _window(
    length: int, scale: float, side: int, rng: np.random.Generator
) -> tuple[NDArray[np.intp], float, float]:
    """Place a crop along one axis. Return the source pixel under each of its own, and its ends."""
    count = min(side, max(int(length * scale), 1))
    extent = min(count / scale, length)
    start = rng.uniform(0, length - extent)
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
