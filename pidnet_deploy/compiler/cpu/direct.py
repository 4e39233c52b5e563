"""Convs computed tap by tap: every INT8 conv, and the FP32 ones that Winograd does not suit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.compiler.cpu.code import Number, Value
from pidnet_deploy.compiler.cpu.frame import Frame, Kernel, Tasks, ceil_div, channel_groups
from pidnet_deploy.compiler.cpu.pointwise import Pixel, store
from pidnet_deploy.compiler.cpu.product import Product, Tile
from pidnet_deploy.compiler.terms import Access, Output


@dataclass(frozen=True)
class Direct(Kernel):
    """A 1x1 or 3x3 conv, and the pointwise terms that follow it."""

    source: Access
    weights: int  # their slot
    output: Output
    inputs: int
    outputs: int
    size: int
    stride: int
    tile: Tile

    @property
    def _runs(self) -> int:
        """Return the runs in one row of taps. Neighbouring pixels join unless they have gaps."""
        return 1 if self.source.pitch == self.inputs * self.source.item else self.size

    def pack(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Order OIHW weights for this kernel."""
        taps = weights.transpose(0, 2, 3, 1)
        return self.tile.pack(taps.reshape(self.outputs, self.size * self._runs, -1))

    def write(self, frame: Frame) -> None:
        output, half = frame.operands[0], self.size // 2
        blocks = frame.code.integer(self.outputs // self.tile.channels) // frame.groups
        for y in frame.code.loop(frame.start, frame.stop.at_most(output.height)):
            self.write_row(
                frame,
                lambda tap, y=y: frame.at(self.source, y * self.stride + tap - half, -half),
                frame.at(self.output.target, y, 0),
                y,
                output.width,
                (frame.group * blocks, (frame.group + 1) * blocks),
            )

    def write_row(
        self,
        frame: Frame,
        source_row: Callable[..., Value],
        target_row: Value,
        y: Value,
        width: Value,
        blocks: tuple[Number, Number] | None = None,
    ) -> None:
        """Write one output row. `source_row(tap)` is the address of a padded input row."""
        code, tile, pitch = frame.code, self.tile, self.source.pitch
        target, term = self.output
        lanes = ceil_div(self.size * self.inputs * self.source.item // self._runs, 4)
        run_bytes = 4 * lanes * tile.channels
        for block in code.loop(*(blocks or (0, self.outputs // tile.channels))):
            weights = frame.operands[self.weights].address
            weights += block * (self.size * self._runs * run_bytes)
            channels = [block * tile.channels + n * tile.lanes for n in range(tile.vectors)]
            for left in code.loop(0, width, tile.rows):
                product = Product(code, tile, integer=self.source.item == 1)
                for run in code.loop(0, self.size * self._runs):
                    start = source_row(run // self._runs)
                    start += (left * self.stride + run % self._runs) * pitch
                    product.add(start, self.stride * pitch, weights + run * run_bytes, lanes)
                for row in range(tile.rows):
                    x = left + row
                    pixel = Pixel(frame, y, x)
                    address = frame.scratch.unless(x < width, target_row + x * target.pitch)
                    for vector, channel in enumerate(channels):
                        value = pixel.value(term, channel, product.result(row, vector))
                        store(address + channel * target.item, target.item, value)

    def tasks(self, size: Size, threads: int) -> Tasks:
        rows = max(size[0] // (16 * threads), 1)
        spans = ceil_div(size[0], rows)
        groups = channel_groups(spans, self.outputs // self.tile.channels, threads)
        return Tasks(spans, rows, groups, 4 * self.outputs)
