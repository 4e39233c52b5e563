"""3x3 FP32 convs by Winograd's F(4x4, 3x3): 36 multiplications where the plain form has 144.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". A 6x6 patch of input is
taken to its values at six points each way, multiplied there, and brought back as a 4x4 tile.
The points are 0, +-A, +-B and infinity; this A and B round far less than the usual 1 and 2.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.compiler.cpu.code import Value
from pidnet_deploy.compiler.cpu.frame import Frame, Kernel, Tasks, ceil_div, channel_groups
from pidnet_deploy.compiler.cpu.pointwise import Pixel, store
from pidnet_deploy.compiler.cpu.product import Product, Tile
from pidnet_deploy.compiler.cpu.target import LINE
from pidnet_deploy.compiler.terms import Access, Output

A, B = 0.5**0.5, 2**0.5
_POINTS = (0, A, -A, B, -B)


def _to_points(d: Sequence[Value]) -> list[Value]:
    values = [d[0] + d[4] - d[2] * 2.5]
    for point, other in ((A, 2.0), (B, 0.5)):  # `other` is the square of the other point
        even, odd = d[4] - d[2] * other, d[3] - d[1] * other
        values += [even + odd * point, even + odd * -point]
    return [*values, d[1] + d[5] - d[3] * 2.5]


def _from_points(m: Sequence[Value]) -> list[Value]:
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        odd_a * A + odd_b * B,
        even_a * 0.5 + even_b * 2.0,
        m[5] + odd_a * A**3 + odd_b * B**3,
    ]


def _both_ways(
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

    frame: Frame
    across: Value  # tiles in a row of the output
    tiles: Value
    patches: Value
    products: Value

    def corner(self, index: Value) -> tuple[Value, Value]:
        tile = self.frame.start + index
        return tile // self.across * 4, tile % self.across * 4


@dataclass(frozen=True)
class Winograd(Kernel):
    """A 3x3 conv of stride 1, and the pointwise terms that follow it."""

    source: Access
    weights: int  # their slot
    output: Output
    inputs: int
    outputs: int
    tile: Tile

    def pack(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        """Take OIHW weights to the points, in the order (block, point, input, output)."""
        rows = [p ** np.arange(3) / np.prod([p - q for q in _POINTS if q != p]) for p in _POINTS]
        one_way = np.array([*rows, [0, 0, 1]])
        taps = weights.reshape(-1, self.tile.channels, self.inputs, 9).transpose(0, 3, 2, 1)
        return np.kron(one_way, one_way).astype(np.float32) @ taps.reshape(len(taps), 9, -1)

    @property
    def _most_tiles(self) -> int:
        """Return the tiles in one task: enough to reuse the weights, and few enough for L2."""
        return ceil_div(36 if self.inputs >= 256 else 24, self.tile.rows) * self.tile.rows

    def _plane(self, channels: int) -> int:
        """Return the bytes for one point. The extra line keeps the 36 in different cache sets."""
        return 4 * self._most_tiles * channels + LINE

    def write(self, frame: Frame) -> None:
        code, output = frame.code, frame.operands[0]
        across = (output.width + 3) // 4
        count = frame.stop.at_most((output.height + 3) // 4 * across) - frame.start
        patches = frame.scratch + 4 * self.outputs
        task = _Task(frame, across, count, patches, patches + 36 * self._plane(self.inputs))
        self._transform_inputs(task)
        blocks = code.integer(self.outputs // self.tile.channels) // frame.groups
        for block in code.loop(frame.group * blocks, (frame.group + 1) * blocks):
            self._multiply(task, block)
            self._transform_outputs(task, block)

    def _transform_inputs(self, task: _Task) -> None:
        code, pitch, plane = task.frame.code, self.source.pitch, self._plane(self.inputs)
        for index in code.loop(0, task.tiles):
            top, left = task.corner(index)
            rows = [task.frame.at(self.source, top + (row - 1), left - 1) for row in range(6)]
            for offset in code.loop(0, 4 * self.inputs, 4 * code.lanes):
                pixels = [[row + offset + column * pitch for column in range(6)] for row in rows]
                patch = task.patches + index * (4 * self.inputs) + offset
                for row, column, value in _both_ways(_to_points, pixels):
                    (patch + (6 * row + column) * plane).store(value)

    def _multiply(self, task: _Task, block: Value) -> None:
        code, tile = task.frame.code, self.tile
        size = 4 * self.inputs * tile.channels
        for point in code.loop(0, 36):
            weights = task.frame.operands[self.weights].address + (block * 36 + point) * size
            for first in code.loop(0, task.tiles, tile.rows):
                share = size * tile.rows // self._most_tiles
                ahead = [(weights + size + first // tile.rows * share, share)]
                ahead += self._pixels_ahead(task, point, first)
                patch = task.patches + point * self._plane(self.inputs) + first * (4 * self.inputs)
                product = Product(code, tile, integer=False)
                product.add(patch, 4 * self.inputs, weights, self.inputs, ahead)
                out = (
                    task.products + point * self._plane(tile.channels) + first * (4 * tile.channels)
                )
                for row in range(tile.rows):
                    for vector in range(tile.vectors):
                        offset = 4 * (row * tile.channels + vector * tile.lanes)
                        (out + offset).store(product.result(row, vector))

    def _pixels_ahead(self, task: _Task, point: Value, first: Value) -> list[tuple[Value, int]]:
        """Return a 36th of the next task's input and of this one's output, for a row of tiles.

        The transforms would wait on memory, which the multiplications leave idle.
        """
        ahead = []
        for tensor, index, rows, above in (
            (self.source, task.tiles + first, 6, 1),
            (self.output.target, first, 4, 0),
        ):
            top, left = task.corner(index)
            parts = 36 // rows
            length = ceil_div(4 * self.tile.rows * tensor.pitch, parts)
            row = task.frame.at(tensor, top + point // parts - above, left)
            ahead.append((row + point % parts * length, length))
        return ahead

    def _transform_outputs(self, task: _Task, block: Value) -> None:
        frame, channels = task.frame, self.tile.channels
        output, plane, (target, term) = frame.operands[0], self._plane(channels), self.output
        for index in frame.code.loop(0, task.tiles):
            top, left = task.corner(index)
            for lane in frame.code.loop(0, channels, self.tile.lanes):
                channel, sums = (
                    block * channels + lane,
                    task.products + (index * channels + lane) * 4,
                )
                points = [[sums + (6 * row + n) * plane for n in range(6)] for row in range(6)]
                for row, column, value in _both_ways(_from_points, points):
                    y, x = top + row, left + column
                    inside = (y < output.height) & (x < output.width)
                    address = frame.scratch.unless(inside, frame.at(target, y, x))
                    result = Pixel(frame, y, x).value(term, channel, value)
                    store(address + channel * target.item, target.item, result)

    def tasks(self, size: Size, threads: int) -> Tasks:
        tiles = ceil_div(size[0], 4) * ceil_div(size[1], 4)
        spans = ceil_div(tiles, self._most_tiles)
        span = ceil_div(ceil_div(tiles, spans), self.tile.rows) * self.tile.rows
        spans = ceil_div(tiles, span)
        groups = channel_groups(spans, self.outputs // self.tile.channels, threads)
        scratch = 4 * self.outputs + 36 * (
            self._plane(self.inputs) + self._plane(self.tile.channels)
        )
        return Tasks(spans, span, groups, scratch)
