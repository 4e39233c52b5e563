"""The authors' boundary labels: OpenCV's Canny(0.1, 0.2) of the class ids, dilated 4x4.

Both thresholds are below one, so every local maximum of the gradient is an edge, and Canny's last
step has nothing to do. The tests hold this to the authors' own output.
"""

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.imaging.jit import kernel

_TAN_22_5 = 13573  # in OpenCV's fixed point, with 15 bits


def edge_labels(ids: NDArray[np.uint8], margin: int = 0) -> NDArray[np.uint8]:
    """Return 1 near a change of id, void included. No edge is found in a border of `margin`."""
    edges = np.zeros((ids.shape[0] + 3, ids.shape[1] + 3), np.uint8)
    _edges(np.pad(ids, 1, "edge"), margin, edges)
    return edges[1:-2, 1:-2]


@kernel
def _edges(ids: NDArray[np.uint8], margin: int, out: NDArray[np.uint8]) -> None:
    height, width = ids.shape[0] - 2, ids.shape[1] - 2
    across, down = np.empty((height, width), np.int16), np.empty((height, width), np.int16)
    size = np.zeros((height + 2, width + 2), np.int16)
    for y in range(height):
        a, b, c = ids[y].astype(np.int16), ids[y + 1].astype(np.int16), ids[y + 2].astype(np.int16)
        for x in range(width):
            dx = a[x + 2] - a[x] + 2 * (b[x + 2] - b[x]) + c[x + 2] - c[x]
            dy = c[x] - a[x] + 2 * (c[x + 1] - a[x + 1]) + c[x + 2] - a[x + 2]
            across[y, x], down[y, x], size[y + 1, x + 1] = dx, dy, abs(dx) + abs(dy)

    for y in range(margin, height - margin):
        for x in range(margin, width - margin):
            here = size[y + 1, x + 1]
            if here == 0:
                continue
            run, rise = abs(across[y, x]), abs(down[y, x]) << 15
            if rise < run * _TAN_22_5:
                peak = here > size[y + 1, x] and here >= size[y + 1, x + 2]
            elif rise > run * _TAN_22_5 + (run << 16):
                peak = here > size[y, x + 1] and here >= size[y + 2, x + 1]
            else:
                slant = -1 if (across[y, x] < 0) != (down[y, x] < 0) else 1
                peak = here > size[y, x + 1 - slant] and here > size[y + 2, x + 1 + slant]
            if peak:
                out[y : y + 4, x : x + 4] = 1
