"""3x3 FP32 convs by Winograd's F(4x4, 3x3): 36 multiplications where the plain form has 144.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". A 6x6 patch of input is
taken to its values at six points each way, multiplied there, and brought back as a 4x4 tile.
The points are 0, +-A, +-B and infinity; this A and B round far less than the usual 1 and 2.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.codegen.llvm import Value, select
from pidnet_deploy.codegen.target import LINE
from pidnet_deploy.compiler.cpu.gemm import GemmMicrokernel, Tile
from pidnet_deploy.compiler.cpu.kernel import (
    Kernel,
    KernelArgs,
    TaskSplit,
    ceil_div,
    channel_groups,
)
from pidnet_deploy.compiler.cpu.pointwise import PixelEmitter, store
from pidnet_deploy.compiler.terms import Access, Output

A, B = 0.5**0.5, 2**0.5
_POINTS = (0, A, -A, B, -B)
_PACKED_AT_ONCE = 512


def _input_transform(d: Sequence[Value]) -> list[Value]:
    values = [d[0] + d[4] - d[2] * 2.5]
    for point, other in ((A, 2.0), (B, 0.5)):  # `other` is the square of the other point
        even, odd = d[4] - d[2] * other, d[3] - d[1] * other
        values += [even + odd * point, even + odd * -point]
    return [*values, d[1] + d[5] - d[3] * 2.5]


def _output_transform(m: Sequence[Value]) -> list[Value]:
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        odd_a * A + odd_b * B,
        even_a * 0.5 + even_b * 2.0,
        m[5] + odd_a * A**3 + odd_b * B**3,
    ]


def _transform_2d(
    transform: Callable[[Sequence[Value]], list[Value]], addresses: list[list[Value]]
) -> Iterator[tuple[int, int, Value]]:
    """Transform a square of vectors down and then across. Yield each with its row and column."""
    columns = [
        transform([address.load(address.code.floats) for address in column])
        for column in zip(*addresses, strict=True)
    ]
    for row, values in enumerate(zip(*columns, strict=True)):
        for column, value in enumerate(transform(values)):
            yield row, column, value


class _Task(NamedTuple):
    """A run of tiles, in reading order, and the scratch memory for their two transforms."""

    args: KernelArgs
    across: Value  # tiles in a row of the output
    tiles: Value
    patches: Value
    products: Value
    dilation: int

    def corner(self, index: Value) -> tuple[Value, Value]:
        """Return a tile's first pixel. Dilated tiles interleave, with gaps between their pixels."""
        tile, gap = self.args.start + index, self.dilation
        top, left = (
            n // gap * (4 * gap) + n % gap for n in (tile // self.across, tile % self.across)
        )
        return top, left


def tiles_along(side: int, dilation: int) -> int:
    """Count the tiles that cover one side of a map."""
    return ceil_div(side, 4 * dilation) * dilation


@dataclass(frozen=True)
class Winograd(Kernel):
    """A 3x3 conv of stride 1, and the pointwise terms that follow it."""

    source: Access
    weights: int  # their slot
    output: Output
    inputs: int
    outputs: int
    tile: Tile
    dilation: int = 1

    def pack(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        """Transform OIHW weights, in the order (block, point, input, output)."""
        rows = [p ** np.arange(3) / np.prod([p - q for q in _POINTS if q != p]) for p in _POINTS]
        one_way = np.array([*rows, [0, 0, 1]])
        taps = weights.reshape(-1, self.tile.channels, self.inputs, 9).transpose(0, 3, 2, 1)
        # Products this small stay on one of BLAS's threads. Waking the others would cost more.
        step = math.gcd(self.tile.channels * self.inputs, _PACKED_AT_ONCE)
        parts = taps.reshape(len(taps), 9, -1, step).swapaxes(1, 2)
        packed = np.empty((len(taps), 36, parts.shape[1], step), np.float32)
        np.matmul(np.kron(one_way, one_way).astype(np.float32), parts, out=packed.swapaxes(1, 2))
        return packed

    @property
    def _tiles_per_task(self) -> int:
        """Return the tiles in one task: enough to reuse the weights, and few enough for L2."""
        return ceil_div(36 if self.inputs >= 256 else 24, self.tile.rows) * self.tile.rows

    def _plane_bytes(self, channels: int) -> int:
        """Return the bytes for one point. The extra line keeps the 36 in different cache sets."""
        return 4 * self._tiles_per_task * channels + LINE

    def emit(self, args: KernelArgs) -> None:
        code, output = args.code, args.operands[0]
        span = 4 * self.dilation
        down, across = (
            (n + (span - 1)) // span * self.dilation for n in (output.height, output.width)
        )
        count = args.stop.at_most(down * across) - args.start
        patches = args.scratch + 4 * self.outputs
        products = patches + 36 * self._plane_bytes(self.inputs)
        task = _Task(args, across, count, patches, products, self.dilation)
        self._transform_inputs(task)
        for block in code.loop(*args.channel_blocks(self.outputs // self.tile.channels)):
            self._multiply(task, block)
            self._transform_outputs(task, block)

    def _transform_inputs(self, task: _Task) -> None:
        code, gap, plane = task.args.code, self.dilation, self._plane_bytes(self.inputs)
        pitch = gap * self.source.pitch
        for index in code.loop(0, task.tiles):
            top, left = task.corner(index)
            rows = [
                task.args.address(self.source, top + (n - 1) * gap, left - gap) for n in range(6)
            ]
            for offset in code.loop(0, 4 * self.inputs, 4 * code.lanes):
                pixels = [[row + offset + column * pitch for column in range(6)] for row in rows]
                patch = task.patches + index * (4 * self.inputs) + offset
                for row, column, value in _transform_2d(_input_transform, pixels):
                    (patch + (6 * row + column) * plane).store(value)

    def _multiply(self, task: _Task, block: Value) -> None:
        code, tile = task.args.code, self.tile
        size = 4 * self.inputs * tile.channels
        for point in code.loop(0, 36):
            weights = task.args.operands[self.weights].address + (block * 36 + point) * size
            for first in code.loop(0, task.tiles, tile.rows):
                share = size * tile.rows // self._tiles_per_task
                prefetch = [(weights + size + first // tile.rows * share, share)]
                prefetch += self._pixels_to_prefetch(task, point, first)
                patch = (
                    task.patches
                    + point * self._plane_bytes(self.inputs)
                    + first * (4 * self.inputs)
                )
                gemm = GemmMicrokernel(code, tile, integer=False)
                gemm.add(patch, 4 * self.inputs, weights, self.inputs, prefetch)
                out = (
                    task.products
                    + point * self._plane_bytes(tile.channels)
                    + first * (4 * tile.channels)
                )
                for row in range(tile.rows):
                    for vector in range(tile.vectors):
                        offset = 4 * (row * tile.channels + vector * tile.lanes)
                        (out + offset).store(gemm.result(row, vector))

    def _pixels_to_prefetch(
        self, task: _Task, point: Value, first: Value
    ) -> list[tuple[Value, int]]:
        """Return a 36th of the next task's input and of this one's output, for a row of tiles.

        The transforms would wait on memory, which the multiplications leave idle.
        """
        prefetch = []
        for tensor, index, rows, above in (
            (self.source, task.tiles + first, 6, 1),
            (self.output.target, first, 4, 0),
        ):
            top, left = task.corner(index)
            parts = 36 // rows
            length = ceil_div(4 * self.tile.rows * tensor.pitch, parts)
            row = task.args.address(tensor, top + (point // parts - above) * self.dilation, left)
            prefetch.append((row + point % parts * length, length))
        return prefetch

    def _transform_outputs(self, task: _Task, block: Value) -> None:
        args, channels = task.args, self.tile.channels
        output, plane, (target, term) = args.operands[0], self._plane_bytes(channels), self.output
        for index in args.code.loop(0, task.tiles):
            top, left = task.corner(index)
            for lane in args.code.loop(0, channels, self.tile.lanes):
                channel, sums = (
                    block * channels + lane,
                    task.products + (index * channels + lane) * 4,
                )
                points = [[sums + (6 * row + n) * plane for n in range(6)] for row in range(6)]
                for row, column, value in _transform_2d(_output_transform, points):
                    y, x = top + row * self.dilation, left + column * self.dilation
                    inside = (y < output.height) & (x < output.width)
                    address = select(inside, args.address(target, y, x), args.scratch)
                    pixel = PixelEmitter(args, y, x)
                    pixel.conv_sums = value
                    result = pixel.emit(term, channel)
                    store(address + channel * target.itemsize, target.itemsize, result)

    def split(self, size: Size, threads: int) -> TaskSplit:
        tiles = tiles_along(size[0], self.dilation) * tiles_along(size[1], self.dilation)
        chunks = ceil_div(tiles, self._tiles_per_task)
        chunk_size = ceil_div(ceil_div(tiles, chunks), self.tile.rows) * self.tile.rows
        chunks = ceil_div(tiles, chunk_size)
        groups = channel_groups(chunks, self.outputs // self.tile.channels, threads)
        scratch = 4 * self.outputs + 36 * (
            self._plane_bytes(self.inputs) + self._plane_bytes(self.tile.channels)
        )
        return TaskSplit(chunks, chunk_size, groups, scratch)
