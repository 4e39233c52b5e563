"""The plain definitions of resizing and of the mask, which every kernel and graph must match."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.imaging.images import Mask, Pixels

Logits = NDArray[np.float32]
Taps = tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]

NOT_FINITE = (
    "the network's output holds NaN or infinity: its weights are damaged,"
    " or its values are too large for this precision"
)


@lru_cache(maxsize=64)
def taps(source: int, target: int, *, align_corners: bool) -> Taps:
    """Return each output position's two inputs, and the second one's weight, as PyTorch does."""
    position = np.arange(target, dtype=np.float64)
    if align_corners:
        position *= (source - 1) / max(target - 1, 1)
    else:
        position = np.maximum((position + 0.5) * source / target - 0.5, 0)
    first = position.astype(np.intp)
    return first, np.minimum(first + 1, source - 1), (position - first).astype(np.float32)


def bilinear(planes: Logits, size: Size, *, align_corners: bool) -> Logits:
    """Resize the last two axes."""
    left, right, weight = taps(planes.shape[-1], size[1], align_corners=align_corners)
    planes = planes[..., left] + weight * (planes[..., right] - planes[..., left])
    top, bottom, weight = taps(planes.shape[-2], size[0], align_corners=align_corners)
    return planes[..., top, :] + weight[:, None] * (planes[..., bottom, :] - planes[..., top, :])


def resize(image: Pixels, size: Size) -> Pixels:
    """Resize an image with no antialiasing, like OpenCV's INTER_LINEAR."""
    planes = bilinear(image.transpose(2, 0, 1).astype(np.float32), size, align_corners=False)
    return (planes + 0.5).astype(np.uint8).transpose(1, 2, 0)


def mask(logits: Logits, size: Size, align_corners: bool) -> Mask:
    """Upsample (classes, height, width) logits, and take the first largest class."""
    return np.argmax(bilinear(logits, size, align_corners=align_corners), 0).astype(np.uint8)
