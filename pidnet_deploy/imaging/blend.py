"""A mask's colours laid over its image, in one pass."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from pidnet_deploy.codegen.llvm import BYTE, INT, INT16, POINTER, FunctionBuilder, Value
from pidnet_deploy.codegen.machine_code import Function, host_function
from pidnet_deploy.imaging.frames import LUMA_SHARES, ColourSpace, Frame
from pidnet_deploy.imaging.images import Mask, Pixels

_SPAN = 32  # pixels that are compared at once, and bytes that are blended at once


def blend(image: Pixels, mask: Mask, palette: NDArray[np.uint8], alpha: float) -> Pixels:
    """Return alpha * palette[mask] + (1 - alpha) * image, for up to three channels."""
    weight, channels = round(alpha * 256), image.shape[2]
    assert mask.shape == image.shape[:2]
    tints = np.zeros((256, channels), np.uint16)
    tints[: len(palette)] = palette.astype(np.uint16) * weight + 128
    out, line = np.empty(image.shape, np.uint8), np.empty(image.shape[1:], np.uint16)
    inputs = np.ascontiguousarray(image), np.ascontiguousarray(mask, np.uint8)
    _kernel(channels)(*inputs, *mask.shape, tints, 256 - weight, line, out)
    return out


def blend_i420(frame: Frame, mask: Mask, palette: NDArray[np.uint8], alpha: float) -> Frame:
    """Blend a video's frame in its own planes, which an encoder takes as they are."""
    colours = _to_yuv(palette, frame.colour_space).T[..., None]
    half = np.ascontiguousarray(mask[::2, ::2])
    planes = map(blend, frame.planes, (mask, half, half), colours, [alpha] * 3)
    return replace(frame, planes=tuple(planes))


def _to_yuv(palette: NDArray[np.uint8], space: ColourSpace) -> NDArray[np.uint8]:
    (red, blue), (black, luma, chroma) = LUMA_SHARES[space.matrix], space.scales
    y = palette @ np.array([red, 1 - red - blue, blue])
    u, v = (palette[:, 2] - y) / (2 - 2 * blue), (palette[:, 0] - y) / (2 - 2 * red)
    yuv = np.stack([black + luma * y, 128 + chroma * u, 128 + chroma * v], 1)
    return yuv.round().clip(0, 255).astype(np.uint8)


@cache
def _kernel(channels: int) -> Callable[..., None]:
    parameters = POINTER, POINTER, INT, INT, POINTER, INT, POINTER, POINTER
    return host_function(Function(("blend", channels), parameters, partial(_emit, channels)))


def _emit(channels: int, code: FunctionBuilder) -> None:
    """A row's tints are kept in `line`, and mended only where its classes differ from above."""
    image, mask, height, width, tints, image_weight, line, out = code.parameters
    length, span, tint = width * channels, ir.IntType(8 * _SPAN), ir.VectorType(INT16, channels)

    def mend(ids: Value, start: Value, stop: Value) -> None:
        for x in code.loop(start, stop):
            index = (ids + x).load(BYTE).cast("zext", INT)
            (line + x * (2 * channels)).store((tints + index * (2 * channels)).load(tint))

    for y in code.loop(0, height):
        ids = mask + y * width
        compared = (width & -_SPAN) * y.at_most(1)  # the first row has none above it
        for x in code.loop(0, compared, _SPAN):
            same = (ids + x).load(span).equals((ids + (x - width)).load(span))
            with code.if_(same.equals(0)):
                mend(ids, x, x + _SPAN)
        mend(ids, compared, width)
        whole = length & -_SPAN
        for lanes, start, stop in ((_SPAN, 0, whole), (1, whole, length)):
            weight = image_weight.cast("trunc", INT16).splat(lanes)
            for x in code.loop(start, stop, lanes):
                pixels = (image + y * length + x).load(ir.VectorType(BYTE, lanes))
                added = (line + x * 2).load(ir.VectorType(INT16, lanes))
                blended = (pixels.cast("zext", INT16) * weight + added) >> 8
                (out + y * length + x).store(blended.cast("trunc", BYTE))
