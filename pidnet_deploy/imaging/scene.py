"""A drawn street scene, for checks and timing where there is no data."""

import numpy as np
from PIL import Image

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.imaging.images import Pixels

_HEIGHT, _WIDTH, _HORIZON = 512, 1024, 250


def street_scene(size: Size, seed: int = 0) -> Pixels:
    """Draw a street. Integer arithmetic keeps its pixels the same on every machine."""
    rng = np.random.RandomState(seed)
    y, x = np.mgrid[:_HEIGHT, :_WIDTH]
    depth, side = y - _HORIZON, np.abs(x - _WIDTH // 2)
    canvas = np.stack([170 + y // 4, 200 + y // 6, np.full_like(y, 245)], -1)

    def box(top: int, left: int, bottom: int, right: int, colour: object) -> None:
        canvas[max(top, 0) : bottom, max(left, 0) : max(right, 0)] = colour

    def blob(row: int, column: int, radius: int, colour: tuple[int, ...], grain: int = 0) -> None:
        inside = (y - row) ** 2 + (x - column) ** 2 < radius**2
        canvas[inside] = colour + rng.randint(-grain, grain + 1, (int(inside.sum()), 1))

    canvas[depth >= 0] = 150, 143, 135  # pavement
    canvas[side < depth * 17 // 10 + 24] = 185, 183, 178  # kerb
    canvas[(side < depth * 16 // 10 + 20) & (depth >= 0)] = 88, 90, 96  # road
    canvas[(side <= depth // 45) & (depth > 0) & (6000 // (np.abs(depth) + 30) % 24 < 12)] = 225

    for near in range(1, 8):  # far to near, so that near things cover far ones
        for sign in (-1, 1):
            centre, half = _WIDTH // 2 + sign * (10 + near * 68), 26 + near * 4
            top, foot = _HORIZON - near * 30 - rng.randint(15, 50), _HORIZON + near * 9
            wall = np.array([135, 110, 95]) + rng.randint(-35, 50)
            box(top, centre - half, foot, centre + half, wall)
            pane = 3 + near
            for row in range(top + pane, foot - 3 * pane, 3 * pane):
                for column in range(centre - half + pane, centre + half - pane, 2 * pane):
                    box(row, column, row + 3 * pane // 2, column + pane, (45, 52, 62))
    for near in (2, 4, 6):
        sign = 1 if near == 4 else -1
        column, foot = _WIDTH // 2 + sign * near * 62, _HORIZON + near * 22
        box(foot - near * 30, column - near, foot, column + near, (58, 46, 36))
        for _ in range(9):
            row, across = rng.randint(-near * 8, near * 8, 2)
            blob(foot - near * 36 + row, column + across, near * 8, (52, 84, 42), 28)
        column = _WIDTH // 2 - sign * near * 56
        box(foot - near * 40, column, foot, column + near, (60, 62, 66))
        blob(foot - near * 40, column + near // 2, near * 3, (200, 35, 35))
    for near, column in ((3, 470), (5, 600), (9, 330)):
        foot, half = _HORIZON + near * 17, near * 10
        paint = rng.randint(25, 190, 3)
        box(foot - near * 3, column - half, foot + near, column + half, (22, 22, 25))
        box(foot - near * 17, column - near * 8, foot - near * 9, column + near * 8, paint)
        box(foot - near * 16, column - near * 7, foot - near * 11, column + near * 7, (30, 38, 46))
        box(foot - near * 10, column - half, foot - near * 2, column + half, paint)
        for lamp in (column - near * 8, column + near * 8):
            blob(foot - near * 7, lamp, near * 3 // 2, (210, 30, 25))

    canvas += rng.randint(-6, 7, (_HEIGHT, _WIDTH, 1))
    image = Image.fromarray(canvas.clip(0, 255).astype(np.uint8))
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))
