"""The plain definitions of pre-processing and of the mask, which every kernel must match.

Pre-processing is in integers, so Python, C++ and the GPU give the network the very same bytes.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.imaging.frames import LUMA_SHARES, ColourSpace, Frame
from pidnet_deploy.imaging.images import Mask, Pixels
from pidnet_deploy.imaging.placement import Placement

Logits = NDArray[np.float32]

NOT_FINITE = (
    "the network's output holds NaN or infinity: its weights are damaged,"
    " or its values are too large for this precision"
)


class Filter(NamedTuple):
    """Resizing along one axis. Each output is a weighted sum of neighbouring inputs."""

    first: NDArray[np.int64]  # each output's first input
    weights: NDArray[np.uint16]  # (outputs, taps); each row sums to 256


@lru_cache(maxsize=64)
def box_filter(source: int, target: int) -> Filter:
    """Average the inputs under each output, as OpenCV's INTER_AREA does.

    In enlarging, the box stays one input wide, which is bilinear interpolation.
    """
    half = max(source, target)  # of the box; an input is 2 * target wide
    start = (2 * np.arange(target, dtype=np.int64) + 1) * source - half
    first = np.maximum(start, 0) // (2 * target)
    last = np.minimum((start + 2 * half - 1) // (2 * target), source - 1)
    count = int((last - first).max()) + 1
    first = np.minimum(first, source - count)
    edges = first[:, None] + np.arange(count + 1)
    covered = (np.clip(2 * target * edges - start[:, None], 0, 2 * half) * 128 + half // 2) // half
    covered[edges == 0], covered[edges == source] = 0, 256  # the border's pixels go on for ever
    return Filter(first, np.diff(covered).astype(np.uint16))


def mirrored(length: int, padded: int) -> NDArray[np.int64]:
    """Return the position that each one of a padded axis repeats: 0 1 2 2 1 0 0 1 for 3 in 8."""
    positions = np.arange(padded, dtype=np.int64) % (2 * length)
    return np.minimum(positions, 2 * length - 1 - positions)


@lru_cache
def rgb_coefficients(space: ColourSpace) -> tuple[int, ...]:
    """Return the fixed-point factors of Y, V in red, U and V in green, U in blue, and a bias."""
    (red, blue), (black, luma, chroma) = LUMA_SHARES[space.matrix], space.scales
    v, u, green = 2 * (1 - red) / chroma, 2 * (1 - blue) / chroma, 1 - red - blue
    factors = 1 / luma, v, -u * blue / green, -v * red / green, u
    return *(round(8192 * factor) for factor in factors), round(32 * (128 - black) / luma) + 17


def preprocess(frame: Frame, placement: Placement) -> Pixels:
    """Return the network's input: resized down and then across, made RGB, and padded."""
    channels, layout = [], frame.layout
    rows, columns = (np.arange(n) + at for n, at in zip(frame.size, frame.origin, strict=True))
    for plane, offset, step, across in layout.channels:
        samples = frame.planes[plane].reshape(len(frame.planes[plane]), -1)[:, offset::step]
        values = samples[rows >> layout.planes[plane].down][:, columns >> across].astype(np.int32)
        for length, padded in zip(placement.content, placement.input, strict=True):
            first, weights = box_filter(len(values), length)
            total = np.sum([values[first + n] * w[:, None] for n, w in enumerate(weights.T)], 0)
            values = ((total + 128) >> 8)[mirrored(length, padded)].T
        channels.append(values)
    if layout.is_yuv:
        y, u, v = (channel - 128 for channel in channels)
        luma, red_v, green_u, green_v, blue_u, bias = rgb_coefficients(frame.colour_space)
        colours = v * red_v >> 8, (u * green_u >> 8) + (v * green_v >> 8), u * blue_u >> 8
        channels = [np.clip(((y * luma >> 8) + bias + each) >> 5, 0, 255) for each in colours]
    return np.stack(channels, 2).astype(np.uint8)


def resize(image: Pixels, size: Size) -> Pixels:
    """Resize an image to exactly this size."""
    frame = Frame.of(image)
    return preprocess(frame, Placement(frame.size, size, size))


class Taps(NamedTuple):
    """Bilinear sampling along one axis."""

    first: NDArray[np.int64]
    second: NDArray[np.int64]
    weight: NDArray[np.float32]  # of the second


@lru_cache(maxsize=64)
def logit_taps(placement: Placement, axis: int, logits: int, align_corners: bool) -> Taps:
    """Return the two logits that each of the image's pixels lies between."""
    scale, offset = placement.logit_line(axis, logits, align_corners)
    position = np.clip(scale * np.arange(placement.image[axis]) + offset, 0, logits - 1)
    first = position.astype(np.int64)
    return Taps(first, np.minimum(first + 1, logits - 1), (position - first).astype(np.float32))


def taps(source: int, target: int, *, align_corners: bool) -> Taps:
    """Return the taps of PyTorch's bilinear resizing."""
    size = target, target
    return logit_taps(Placement(size, size, size), 0, source, align_corners)


def upsample(logits: Logits, placement: Placement, align_corners: bool) -> Logits:
    """Sample the last two axes at the image's pixels. With no padding, this is PyTorch's rule."""
    left, right, weight = logit_taps(placement, 1, logits.shape[-1], align_corners)
    planes = logits[..., left] + weight * (logits[..., right] - logits[..., left])
    top, bottom, weight = logit_taps(placement, 0, logits.shape[-2], align_corners)
    return planes[..., top, :] + weight[:, None] * (planes[..., bottom, :] - planes[..., top, :])


def bilinear(planes: Logits, size: Size, *, align_corners: bool) -> Logits:
    """Resize the last two axes."""
    return upsample(planes, Placement(size, size, size), align_corners)


def mask(logits: Logits, placement: Placement, align_corners: bool) -> Mask:
    """Upsample (classes, height, width) logits, and take the first largest class."""
    return np.argmax(upsample(logits, placement, align_corners), 0).astype(np.uint8)
