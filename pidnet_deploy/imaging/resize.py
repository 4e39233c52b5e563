"""An image to the network's input: bilinear resizing and channel order, in one pass."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.imaging.jit import kernel
from pidnet_deploy.imaging.reference import Taps, taps

_PIXELS_PER_THREAD = 2**16


def resize_into(image: Pixels, out: Pixels, bgr: bool, workers: Workers) -> None:
    """Fill the contiguous `out` with `image`, as RGB."""
    source = image.reshape(len(image), -1)
    source.flags.writeable = False  # or Numba would compile again for read-only images
    target = out.reshape(len(out), -1)
    most = out.size // 3 // _PIXELS_PER_THREAD
    if image.shape != out.shape:
        rows = taps(image.shape[0], out.shape[0], align_corners=False)
        left, right, across = taps(image.shape[1], out.shape[1], align_corners=False)
        channels = np.array([2, 1, 0] if bgr else [0, 1, 2], np.uint32)
        columns = (
            (3 * left[:, None] + channels).astype(np.uint32).ravel(),
            (3 * right[:, None] + channels).astype(np.uint32).ravel(),
            across.repeat(3),
        )
        workers.run(partial(_resize, source, rows, columns, target), most)
    elif bgr:
        workers.run(partial(_to_rgb, source, target), most // 4)
    else:
        out[...] = image


@kernel
def _to_rgb(source: NDArray[np.uint8], target: NDArray[np.uint8], part: int, parts: int) -> None:
    for y in range(len(target) * part // parts, len(target) * (part + 1) // parts):
        bgr, rgb = source[y], target[y]
        for x in range(len(rgb) // 3):
            rgb[3 * x], rgb[3 * x + 1], rgb[3 * x + 2] = bgr[3 * x + 2], bgr[3 * x + 1], bgr[3 * x]


@kernel
def _resize(
    source: NDArray[np.uint8],
    rows: Taps,
    columns: tuple[NDArray[np.uint32], NDArray[np.uint32], NDArray[np.float32]],
    target: NDArray[np.uint8],
    part: int,
    parts: int,
) -> None:
    left, right, across = columns
    line = np.empty(source.shape[1], np.float32)
    for y in range(len(target) * part // parts, len(target) * (part + 1) // parts):
        top, bottom, down, out = source[rows[0][y]], source[rows[1][y]], rows[2][y], target[y]
        for x in range(len(line)):
            above = np.float32(top[x])
            line[x] = above + down * (np.float32(bottom[x]) - above) + np.float32(0.5)
        for x in range(len(out)):
            out[x] = np.int32(line[left[x]] + across[x] * (line[right[x]] - line[left[x]]))
