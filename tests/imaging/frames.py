"""Frames in every pixel format, for the tests of each implementation."""

import numpy as np
from hypothesis import strategies as st

from pidnet_deploy.imaging.frames import LAYOUTS, LUMA_SHARES, ColourSpace, Frame, yuv_frame

SPACES = [ColourSpace(matrix, full) for matrix in LUMA_SHARES for full in (False, True)]


def encode(image, format, space=SPACES[0]):
    """Return an RGB image with even sides as a camera would give it, by the standards' formulas."""
    if format in ("rgb", "bgr"):
        return np.ascontiguousarray(image[..., :: 1 if format == "rgb" else -1])
    (red, blue), (height, width) = LUMA_SHARES[space.matrix], image.shape[:2]
    y = image @ [red, 1 - red - blue, blue]
    uv = np.stack([(image[..., 2] - y) / (1 - blue), (image[..., 0] - y) / (1 - red)], 2) / 2
    if not space.full_range:
        y, uv = 16 + y * 219 / 255, uv * 224 / 255
    uv = 128 + uv.reshape(height, width // 2, 2, 2).mean(2)
    if format == "yuyv":
        whole = np.stack([y, uv.reshape(height, width)], 2)
    else:
        uv = (uv[::2] + uv[1::2]) / 2
        whole = np.vstack(
            [y, (uv if format == "nv12" else uv.transpose(2, 0, 1)).reshape(-1, width)]
        )
    return whole.round().clip(0, 255).astype(np.uint8)


def as_frame(array, format, space=SPACES[0]):
    return yuv_frame(array, format, space) if LAYOUTS[format].is_yuv else Frame.of(array, format)


@st.composite
def frames(draw):
    """Any crop of noise, whose YUV values also fall outside RGB's range."""
    format, space = draw(st.sampled_from([*LAYOUTS])), draw(st.sampled_from(SPACES))
    height, width = (2 * draw(st.integers(1, 60)) for _ in range(2))
    shape = encode(np.zeros((height, width, 3)), format).shape
    array = np.random.default_rng(draw(st.integers(0, 99))).integers(0, 256, shape, np.uint8)
    top, left = (draw(st.integers(0, min(side - 1, 3))) for side in (height, width))
    size = tuple(max(side - draw(st.integers(0, 1)), 1) for side in (height - top, width - left))
    return as_frame(array, format, space).crop(top, left, size)
