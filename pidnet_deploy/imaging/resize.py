"""A frame to the network's input, in one pass: resizing, conversion to RGB and padding.

reference.py defines the result. The kernel makes 16 rows at a time. It filters down the source's
bytes, whatever their format, and transposes them, so that filtering across is vector code too.
"""

from collections.abc import Callable
from functools import cache, lru_cache, partial

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from pidnet_deploy.codegen.llvm import (
    BYTE,
    INT,
    INT16,
    INT32,
    POINTER,
    FunctionBuilder,
    Value,
    Variable,
)
from pidnet_deploy.codegen.machine_code import Function, host_function
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.frames import LAYOUTS, Format, Frame, Layout
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.reference import Filter, box_filter, mirrored, rgb_coefficients

_BYTES_PER_THREAD = 2**19  # read and written
_ROWS = 16  # in a block
_CHUNK = 128  # bytes of a row that are filtered at once
_COLUMN, _WORDS = ir.VectorType(BYTE, _ROWS), ir.VectorType(INT16, _ROWS)


def network_input(frame: Frame, placement: Placement, workers: Workers) -> Pixels:
    """Return the frame as the network takes it. That may be the frame's own array."""
    if frame.format == "rgb" and frame.size == placement.input:
        return np.ascontiguousarray(frame.planes[0])
    out = np.empty((*placement.input, 3), np.uint8)
    preprocess_into(frame, placement, out, workers)
    return out


def preprocess_into(frame: Frame, placement: Placement, out: Pixels, workers: Workers) -> None:
    """Fill the contiguous `out`."""
    (height, width), (rows, columns) = placement.content, placement.input
    most = (sum(plane.size for plane in frame.planes) + out.size) // _BYTES_PER_THREAD
    if frame.size == (height, width) and width == columns and frame.format == "rgb":
        out[:height] = frame.planes[0]
    elif frame.size == (height, width) and width == columns >= _ROWS and frame.format == "bgr":
        workers.run(partial(_swap_rows, _swap_kernel(), frame.planes[0], out), most // 4)
    else:
        planes = [*map(_at_least_a_chunk_wide, frame.planes)]
        workers.run(
            partial(_resize_rows, _kernel(frame.format), frame, planes, placement, out), most
        )
    for start in range(height, rows, height):
        count = min(height, rows - start)
        out[start : start + count] = out[start - count : start][::-1]


def _at_least_a_chunk_wide(plane: Pixels) -> Pixels:
    narrow = plane.shape[1] * plane.shape[2] < _CHUNK
    return np.pad(plane, [(0, 0), (0, _CHUNK), (0, 0)]) if narrow else plane


@lru_cache(maxsize=64)
def _padded_filter(source: int, target: int, padded: int, origin: int) -> Filter:
    first, weights = box_filter(source, target)
    repeated = mirrored(target, padded)
    return Filter(first[repeated] + origin, weights[repeated])


def _resize_rows(
    kernel: Callable[..., None],
    frame: Frame,
    planes: list[Pixels],
    placement: Placement,
    out: Pixels,
    part: int,
    parts: int,
) -> None:
    (height, width), columns = placement.content, placement.input[1]
    down = _padded_filter(frame.size[0], height, height, frame.origin[0])
    across = _padded_filter(frame.size[1], width, columns, frame.origin[1])
    table = np.array([(p.ctypes.data, p.strides[0], p[0].size) for p in planes], np.int64)
    pitch = (max(sum(plane[0].size for plane in planes), 3 * columns) // 64 + 1 | 1) * 64
    scratch = np.empty(3 * _ROWS * pitch + 64, np.uint8)
    kernel(
        *(table, np.array(rgb_coefficients(frame.colour_space), np.int16)),
        *(*down, down.weights.shape[1], *across, across.weights.shape[1]),
        *(out, columns, height * part // parts, height * (part + 1) // parts),
        *(scratch[-scratch.ctypes.data % 64 :], pitch),
    )


@cache
def _kernel(format: Format) -> Callable[..., None]:
    axis = POINTER, POINTER, INT
    parameters = POINTER, POINTER, *axis, *axis, POINTER, INT, INT, INT, POINTER, INT
    emit = partial(_emit_resize, layout=LAYOUTS[format])
    return host_function(Function(("resize", format), parameters, emit))


def _emit_resize(code: FunctionBuilder, layout: Layout) -> None:
    planes, coefficients, *filters, out, width, top, bottom, lines, pitch = code.parameters
    transposed = lines + pitch * _ROWS
    resized = transposed + pitch * _ROWS  # transposed too
    starts = [code.integer(0)]  # of each plane in a line, and then the line's length
    for index in range(len(layout.planes)):
        starts.append(starts[-1] + (planes + (24 * index + 16)).load(INT))
    factors = [(coefficients + 2 * index).load(INT16).splat(_ROWS) for index in range(6)]

    for block in code.loop(top, bottom, _ROWS):
        end = (block + _ROWS).at_most(bottom)
        for y in code.loop(block, end):
            for index, plane in enumerate(layout.planes):
                line = lines + (y - block) * pitch + starts[index]
                _filter_down(code, planes + 24 * index, plane.down, filters[:3], y, line)
        for x in code.loop(0, starts[-1], 32):
            rows = [(lines + pitch * n + x).load(ir.VectorType(BYTE, 32)) for n in range(_ROWS)]
            for n, pair in enumerate(_transpose(rows)):
                (transposed + (x + n) * _ROWS).store(pair.shuffle(range(16)))
                (transposed + (x + n + 16) * _ROWS).store(pair.shuffle(range(16, 32)))
        for x in code.loop(0, width):
            columns = [transposed + (starts[c.plane] + c.offset) * _ROWS for c in layout.channels]
            values = _filter_across(code, columns, layout, filters[3:], x)
            for n, value in enumerate(_to_rgb(values, factors) if layout.is_yuv else values):
                (resized + (x * 3 + n) * _ROWS).store(value.cast("trunc", BYTE))
        for x in code.loop(0, width * 3, 32):
            halves = [(resized + (x + n) * _ROWS).load(_COLUMN) for n in range(32)]
            pairs = [halves[n].shuffle(range(32), halves[n + 16]) for n in range(16)]
            for n, row in enumerate(_transpose(pairs)):
                (lines + pitch * n + x).store(row)
        for y in code.loop(block, end):
            code.copy(out + y * width * 3, lines + (y - block) * pitch, width * 3)


def _filter_down(
    code: FunctionBuilder, plane: Value, shift: int, down: list[Value], y: Value, line: Value
) -> None:
    """Write one row of a plane. Even and odd bytes are summed apart, which needs no shuffles."""
    source, stride, length = plane.load(POINTER), (plane + 8).load(INT), (plane + 16).load(INT)
    firsts, weights, taps = down
    first, words = (firsts + y * 8).load(INT), ir.VectorType(INT16, 2 * code.lanes)
    offsets = range(0, _CHUNK, 4 * code.lanes)
    for chunk in code.loop(0, length, _CHUNK):
        x = chunk.at_most(length - _CHUNK)
        sums = [[Variable(code.constant(words, 128)) for _ in range(2)] for _ in offsets]
        for tap in code.loop(0, taps):
            weight = (weights + (y * taps + tap) * 2).load(INT16).splat(words.count)
            row = source + ((first + tap) >> shift) * stride + x
            for offset, (even, odd) in zip(offsets, sums, strict=True):
                pairs = (row + offset).load(words)
                even.set(even.get() + (pairs & 255) * weight)
                odd.set(odd.get() + (pairs >> 8) * weight)
        for offset, (even, odd) in zip(offsets, sums, strict=True):
            (line + x + offset).store((even.get() >> 8) + (odd.get() & -256))


def _filter_across(
    code: FunctionBuilder, columns: list[Value], layout: Layout, across: list[Value], x: Value
) -> list[Value]:
    """Return one column of each channel, as 16-bit integers."""
    firsts, weights, taps = across
    first, sums = (
        (firsts + x * 8).load(INT),
        [Variable(code.constant(_WORDS, 128)) for _ in columns],
    )
    for tap in code.loop(0, taps):
        weight = (weights + (x * taps + tap) * 2).load(INT16).splat(_ROWS)
        for total, start, channel in zip(sums, columns, layout.channels, strict=True):
            column = start + ((first + tap) >> channel.across) * (channel.step * _ROWS)
            total.set(total.get() + column.load(_COLUMN).cast("zext", INT16) * weight)
    return [total.get() >> 8 for total in sums]


def _to_rgb(yuv: list[Value], factors: list[Value]) -> list[Value]:
    def product(value: Value, factor: Value) -> Value:  # a product's high half: one instruction
        wide = ((value - 128) * 256).cast("sext", INT32) * factor.cast("sext", INT32)
        return (wide >> 16).cast("trunc", INT16)

    (y, u, v), (luma, red_v, green_u, green_v, blue_u, bias) = yuv, factors
    grey = product(y, luma) + bias
    colours = product(v, red_v), product(u, green_u) + product(v, green_v), product(u, blue_u)
    return [(grey + colour).at_least(0).at_most(255 * 32) >> 5 for colour in colours]


def _transpose(rows: list[Value]) -> list[Value]:
    """Transpose two blocks of 16x16 bytes that lie side by side."""
    zips = [
        [block + half + n // 2 + 32 * (n % 2) for block in (0, 16) for n in range(16)]
        for half in (0, 8)
    ]
    for _ in range(4):
        rows = [rows[n].shuffle(order, rows[n + 8]) for n in range(8) for order in zips]
    return rows


def _swap_rows(
    kernel: Callable[..., None], image: NDArray[np.uint8], out: Pixels, part: int, parts: int
) -> None:
    top, bottom = len(image) * part // parts, len(image) * (part + 1) // parts
    kernel(image, image.strides[0], out, image[0].size, top, bottom)


@cache
def _swap_kernel() -> Callable[..., None]:
    """Return the kernel for BGR of the right size, which needs no filter."""

    def emit(code: FunctionBuilder) -> None:
        source, stride, out, length, top, bottom = code.parameters
        for y in code.loop(top, bottom):
            for chunk in code.loop(0, length, 48):
                x = chunk.at_most(length - 48)
                pixels = (source + y * stride + x).load(ir.VectorType(BYTE, 48))
                (out + y * length + x).store(pixels.shuffle(n + 2 - n % 3 * 2 for n in range(48)))

    return host_function(Function("swap", (POINTER, INT, POINTER, INT, INT, INT), emit))
