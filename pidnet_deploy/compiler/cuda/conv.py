"""Convs as matrix products, with no unfolded copy of the input. Sums are FP32.

`n`, `y`, `x` and `live` are columns with one entry for each pixel of the tile, and `c` is a row
with one for each channel. Weights are OHWI, which is also how cuDNN reads them.
"""

import triton
import triton.language as tl


@triton.jit
def conv(
    source: tl.tensor,
    weights: tl.tensor,
    n: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    c: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    PITCH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Return a tile of sums. `height` and `width` are the source's."""
    top, left = y * STRIDE - SIZE // 2 * DILATION, x * STRIDE - SIZE // 2 * DILATION
    TOTAL: tl.constexpr = SIZE * SIZE * INPUTS
    k = tl.arange(0, DEPTH)
    corner = source + ((n * height + top) * width + left) * PITCH
    filters = weights + c * TOTAL + k[:, None]
    sums = tl.zeros((y.shape[0], c.shape[1]), tl.float32)
    # One flat loop, so that the compiler overlaps its loads with the products across taps too.
    for step in range((TOTAL + DEPTH - 1) // DEPTH):
        if INPUTS % DEPTH == 0:
            tap, channel = step // (INPUTS // DEPTH), step % (INPUTS // DEPTH) * DEPTH + k[None, :]
            inside, known = live, c < OUTPUTS
        else:  # a narrow input: one pass reads from more than one tap, and the last is masked
            index = step * DEPTH + k[None, :]
            tap, channel = index // INPUTS, index % INPUTS
            inside = live & (index < TOTAL)
            known = (c < OUTPUTS) & (step * DEPTH + k[:, None] < TOTAL)
        down, across = tap // SIZE * DILATION, tap % SIZE * DILATION
        if SIZE > 1:
            inside = inside & (top + down >= 0) & (top + down < height)
            inside = inside & (left + across >= 0) & (left + across < width)
        pixels = tl.load(corner + ((down * width + across) * PITCH + channel), inside, 0.0)
        taps = tl.load(filters + step * DEPTH, known, 0.0)
        sums = tl.dot(pixels, taps, sums, input_precision="ieee")
    return sums


@triton.jit
def image_conv(
    image: tl.tensor,
    weights: tl.tensor,
    means: tl.tensor,
    n: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    c: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    OUTPUTS: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
) -> tl.tensor:
    """Return a conv's sums from the image's bytes, 32 inputs at a time."""
    INPUTS: tl.constexpr = 3 * SIZE * SIZE
    sums = tl.zeros((y.shape[0], c.shape[1]), tl.float32)
    for first in tl.static_range(0, INPUTS, 32):
        k, j = first + tl.arange(0, 32)[None, :], first + tl.arange(0, 32)[:, None]
        row = y * STRIDE + (k // (3 * SIZE) - SIZE // 2) * DILATION
        column = x * STRIDE + (k // 3 % SIZE - SIZE // 2) * DILATION
        inside = live & (k < INPUTS) & (row >= 0) & (row < height)
        inside = inside & (column >= 0) & (column < width)
        pixels = tl.load(image + ((n * height + row) * width + column) * 3 + k % 3, inside, 0)
        centred = tl.where(inside, pixels.to(tl.float32) - tl.load(means + k % 3), 0.0)
        taps = tl.load(weights + c * INPUTS + j, (j < INPUTS) & (c < OUTPUTS), 0.0)
        sums = tl.dot(centred.to(taps.dtype), taps, sums, input_precision="ieee")
    return sums


@triton.jit
def depthwise(
    source: tl.tensor,
    weights: tl.tensor,
    n: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    c: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    PITCH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
) -> tl.tensor:
    """Return a depthwise conv's sums, which need no matrix product."""
    sums = tl.zeros((y.shape[0], c.shape[1]), tl.float32)
    for tap in tl.static_range(SIZE * SIZE):
        row = y * STRIDE + (tap // SIZE - SIZE // 2) * DILATION
        column = x * STRIDE + (tap % SIZE - SIZE // 2) * DILATION
        inside = live & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        address = source + (((n * height + row) * width + column) * PITCH + c)
        pixels = tl.load(address, inside & (c < OUTPUTS), 0.0).to(tl.float32)
        sums += pixels * tl.load(weights + c * (SIZE * SIZE) + tap, c < OUTPUTS, 0.0).to(tl.float32)
    return sums
