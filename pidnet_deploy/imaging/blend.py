"""A mask's colours laid over its image, in one pass."""

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.imaging.images import Mask, Pixels
from pidnet_deploy.imaging.jit import kernel


def blend(image: Pixels, mask: Mask, palette: NDArray[np.uint8], alpha: float) -> Pixels:
    """Return alpha * palette[mask] + (1 - alpha) * image."""
    weight, out = round(alpha * 256), np.empty((*mask.shape, 3), np.uint8)
    tints = np.zeros((256, 4), np.uint16)
    tints[: len(palette), :3] = palette.astype(np.uint16) * weight + 128
    pixels = image.reshape(len(out), out[0].size)
    pixels.flags.writeable = False  # or Numba would compile again for read-only images
    _blend(pixels, mask, tints, np.uint16(256 - weight), out.reshape(pixels.shape))
    return out


@kernel
def _blend(
    image: NDArray[np.uint8],
    mask: Mask,
    tints: NDArray[np.uint16],
    image_weight: np.uint16,
    out: NDArray[np.uint8],
) -> None:
    line = np.empty(out.shape[1], np.uint16)
    for y in range(len(out)):
        ids, source, target = mask[y], image[y], out[y]
        for x in range(len(ids)):
            n = ids[x]
            line[3 * x], line[3 * x + 1], line[3 * x + 2] = tints[n, 0], tints[n, 1], tints[n, 2]
        for x in range(len(line)):
            target[x] = np.uint16(source[x] * image_weight + line[x]) >> 8
