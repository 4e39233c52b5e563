"""Reading maps at other sizes: resizing and pooling. Arguments are named as in `conv`."""

import triton
import triton.language as tl


@triton.jit
def taps(
    position: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    NEAREST: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Mirror `reference.taps`."""
    scale = source.to(tl.float32) / target.to(tl.float32)
    exact = tl.maximum((position.to(tl.float32) + 0.5) * scale - 0.5, 0.0)
    if ALIGNED:
        scale = (source - 1).to(tl.float32) / tl.maximum(target - 1, 1).to(tl.float32)
        exact = position.to(tl.float32) * scale
    if NEAREST:
        exact = (position * source // target).to(tl.float32)
    first = exact.to(tl.int32)
    return first, tl.minimum(first + 1, source - 1), exact - first.to(tl.float32)


@triton.jit
def resize(
    channels: tl.tensor,
    wanted: tl.tensor,
    n: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    PITCH: tl.constexpr,
    NEAREST: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """Sample a map. `channels` points into its first pixel."""
    top, bottom, down = taps(y, height, out_height, NEAREST, ALIGNED)
    left, right, across = taps(x, width, out_width, NEAREST, ALIGNED)
    above, below = (n * height + top) * width, (n * height + bottom) * width
    a = tl.load(channels + (above + left) * PITCH, wanted, 0.0).to(tl.float32)
    b = tl.load(channels + (above + right) * PITCH, wanted, 0.0).to(tl.float32)
    c = tl.load(channels + (below + left) * PITCH, wanted, 0.0).to(tl.float32)
    d = tl.load(channels + (below + right) * PITCH, wanted, 0.0).to(tl.float32)
    upper, lower = a + across * (b - a), c + across * (d - c)
    return upper + down * (lower - upper)


@triton.jit
def pool(
    channels: tl.tensor,
    wanted: tl.tensor,
    n: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    PITCH: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """Average one pixel's window, with the padding counted. A WINDOW of 0 is the whole map.

    These maps are tiny, so a loop over single pixels would only wait on memory.
    """
    BEFORE: tl.constexpr = max(WINDOW - 1, 0) // 2
    if WINDOW == 0:
        across = width
        area = height * width
    else:
        across = WINDOW
        area = WINDOW * WINDOW
    total = tl.zeros((AT_ONCE, channels.shape[1]), tl.float32)
    for first in range(0, area, AT_ONCE):
        index = first + tl.arange(0, AT_ONCE)[:, None]
        row, column = (
            y * STRIDE - BEFORE + index // across,
            x * STRIDE - BEFORE + index % across,
        )
        inside = (index < area) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        address = channels + ((n * height + row) * width + column) * PITCH
        total += tl.load(address, wanted & inside, 0.0).to(tl.float32)
    return tl.sum(total, 0, keep_dims=True) / area


@triton.jit
def max_pool(
    channels: tl.tensor,
    wanted: tl.tensor,
    n: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    PITCH: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Take each window's maximum. Repeating the edge in place of the padding changes none."""
    BEFORE: tl.constexpr = (WINDOW - 1) // 2
    largest = tl.full(wanted.shape, float("-inf"), tl.float32)
    for tap in tl.static_range(WINDOW * WINDOW):
        row = tl.minimum(tl.maximum(y * STRIDE + (tap // WINDOW - BEFORE), 0), height - 1)
        column = tl.minimum(tl.maximum(x * STRIDE + (tap % WINDOW - BEFORE), 0), width - 1)
        values = tl.load(channels + ((n * height + row) * width + column) * PITCH, wanted, 0.0)
        largest = tl.maximum(largest, values.to(tl.float32), tl.PropagateNan.ALL)
    return largest


@triton.jit
def depth_to_space(
    channels: tl.tensor,
    wanted: tl.tensor,
    n: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    PITCH: tl.constexpr,
    BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """Read the share of a pixel's channels that belongs to one place in its block."""
    pixel = (n * height + y // BLOCK) * width + x // BLOCK
    first = (y % BLOCK * BLOCK + x % BLOCK) * OUTPUTS
    return tl.load(channels + (pixel * PITCH + first), wanted, 0.0).to(tl.float32)
