"""A mask's regions as polygons. Their edges run between pixels, so they give the mask exactly.

A region is the pixels of one class that are joined by their sides.
"""

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.imaging.images import Mask
from pidnet_deploy.imaging.jit import kernel

Ring = NDArray[np.int32]  # (corners, 2), as x and y; the last corner joins the first
Polygon = list[Ring]  # the outline, clockwise on the screen, and then each hole, anticlockwise

_RIGHT, _DOWN, _LEFT, _UP = range(4)


def trace_polygons(mask: Mask, classes: int) -> list[list[Polygon]]:
    """Return each class's polygons, in the order of their top left corners."""
    padded = np.full((mask.shape[0] + 2, mask.shape[1] + 2), -1, np.int16)
    padded[1:-1, 1:-1] = mask
    regions, traced = np.zeros(padded.size, np.int32), np.zeros(padded.size, np.bool_)
    corners, rings = _trace(padded.ravel(), padded.shape[1], regions, traced)
    points = (np.stack(np.divmod(corners, padded.shape[1])[::-1], 1) - 1).astype(np.int32)
    by_class: list[list[Polygon]] = [[] for _ in range(classes)]
    polygons, start = list[Polygon](), 0
    for class_id, region, stop in rings.reshape(-1, 3).tolist():
        if region > len(polygons):
            polygons.append([])
            by_class[class_id].append(polygons[-1])
        polygons[region - 1].append(points[start:stop])
        start = stop
    return by_class


@kernel
def _trace(
    ids: NDArray[np.int16], pitch: int, regions: NDArray[np.int32], traced: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Follow each ring, with its region on the right.

    A corner has the index of the pixel to its lower right.
    `regions` numbers the pixels whose left side is on a ring, and `traced` marks right sides.
    Read row by row, a new outline first shows as a left side, and a new hole as a right side.
    """
    steps = np.array([1, pitch, -1, -pitch])
    ahead_right = np.array([0, -1, -pitch - 1, -pitch])  # the pixel, by direction
    corners, rings, count, region = [0][:0], [0][:0], 0, 0
    for pixel in range(pitch, len(ids) - pitch):
        if ids[pixel] == ids[pixel - 1]:
            continue
        for is_hole in (True, False):  # the end of one run, and then the start of the next
            own = ids[pixel - 1] if is_hole else ids[pixel]
            if own < 0 or (traced[pixel - 1] if is_hole else regions[pixel] != 0):
                continue
            if not is_hole:
                region = count = count + 1
            first = _DOWN if is_hole else _RIGHT
            corner, direction = pixel, first
            while True:
                if direction == _DOWN:
                    traced[corner - 1] = True
                elif direction == _UP:
                    regions[corner - pitch] = region
                corner += steps[direction]
                if ids[corner + ahead_right[direction]] != own:
                    direction = (direction + 1) & 3
                    corners.append(corner)
                elif ids[corner + ahead_right[(direction - 1) & 3]] == own:
                    direction = (direction - 1) & 3
                    corners.append(corner)
                if corner == pixel and direction == first:
                    break
            rings.extend([int(own), int(region), len(corners)])
        region = regions[pixel]
    return np.array(corners), np.array(rings)
