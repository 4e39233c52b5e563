"""Convs computed tap by tap: every INT8 conv, and the FP32 ones that Winograd does not suit."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.codegen.llvm import Number, Value
from pidnet_deploy.compiler.cpu.gemm import GemmMicrokernel, Tile
from pidnet_deploy.compiler.cpu.kernel import (
    Kernel,
    KernelArgs,
    TaskSplit,
    ceil_div,
    channel_groups,
)
from pidnet_deploy.compiler.cpu.pointwise import store_tile
from pidnet_deploy.compiler.cpu.resize import RowCache, resized_terms
from pidnet_deploy.compiler.terms import Access, Output, Term


@dataclass(frozen=True)
class Direct(Kernel):
    """A conv of any odd size, and the pointwise terms that follow it."""

    source: Access
    weights: int  # their slot
    output: Output
    inputs: int
    outputs: int
    size: int
    stride: int
    tile: Tile
    dilation: int = 1
    skips_padding: bool = False  # which it may where a byte of padding is 0

    @property
    def _runs(self) -> int:
        """Count the contiguous runs of input under one row of taps: one, unless there are gaps."""
        return 1 if self.dilation * self.source.pitch == self._pixel_bytes else self.size

    @property
    def _pixel_bytes(self) -> int:
        return self.inputs * self.source.itemsize

    @property
    def _shares_loads(self) -> bool:
        """Say whether the tile is narrow, and each tap starts at a whole lane."""
        plain = (self.size, self.dilation) == (3, 1)
        return plain and self.tile.vectors == 1 and self._pixel_bytes % 4 == 0

    @property
    def cached_resizes(self) -> list[Term]:
        return resized_terms([self.output])

    def pack(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Order OIHW weights for this kernel."""
        taps = weights.transpose(0, 2, 3, 1)
        return self.tile.pack(taps.reshape(self.outputs, self.size * self._runs, -1))

    def emit(self, args: KernelArgs) -> None:
        output, half = args.operands[0], self.size // 2 * self.dilation
        blocks = args.channel_blocks(self.outputs // self.tile.channels)
        rows = RowCache(args, [self.output], args.scratch + 4 * self.outputs)
        for y in args.code.loop(args.start, args.stop.at_most(output.height)):
            rows.fill(y)
            self.emit_row(
                args,
                lambda tap, y=y: args.address(
                    self.source, y * self.stride + tap * self.dilation - half, -half
                ),
                args.address(self.output.target, y, 0),
                y,
                output.width,
                blocks,
                rows,
            )

    def emit_row(
        self,
        args: KernelArgs,
        source_row: Callable[..., Value],
        target_row: Value,
        y: Value,
        width: Value,
        blocks: tuple[Number, Number] | None = None,
        rows: RowCache | None = None,
    ) -> None:
        """Generate one output row. `source_row(tap)` is the address of a padded input row."""
        code, tile, pitch = args.code, self.tile, self.source.pitch
        lanes = ceil_div(self.size * self._pixel_bytes // self._runs, 4)
        run_bytes = 4 * lanes * tile.channels
        for block in code.loop(*(blocks or (0, self.outputs // tile.channels))):
            weights = args.operands[self.weights].address
            weights += block * (self.size * self._runs * run_bytes)
            channels = [block * tile.channels + n * tile.lanes for n in range(tile.vectors)]
            for left in code.loop(0, width, tile.rows):
                gemm = GemmMicrokernel(code, tile, integer=self.source.itemsize == 1)
                if self._shares_loads:
                    for tap in code.loop(0, 3):
                        start = source_row(tap) + left * (self.stride * pitch)
                        taps = weights + tap * (self._runs * run_bytes)
                        gemm.add_three_taps(start, pitch, self.stride, taps, self._pixel_bytes // 4)
                else:
                    runs = self.size * self._runs  # a loop would slow the image's short ones
                    for run in map(code.integer, range(runs)) if lanes <= 3 else code.loop(0, runs):
                        start = source_row(run // self._runs)
                        start += (left * self.stride + run % self._runs * self.dilation) * pitch
                        with self._unless_padding(args, y, left, run):
                            gemm.add(start, self.stride * pitch, weights + run * run_bytes, lanes)
                sums = [partial(gemm.result, row) for row in range(tile.rows)]
                store_tile(args, self.output, target_row, y, left, width, channels, sums, rows)

    def _unless_padding(
        self, args: KernelArgs, y: Value, left: Value, tap: Value
    ) -> AbstractContextManager[object]:
        """Skip a tap that reads only padding, as much of a widely dilated conv does."""
        if not self.skips_padding:
            return nullcontext()
        source, half = args.operands[self.source.slot], self.size // 2
        row = y * self.stride + (tap // self.size - half) * self.dilation
        column = left * self.stride + (tap % self.size - half) * self.dilation
        across = (column > -self.tile.rows * self.stride) & (column < source.width)
        return args.code.if_((row > -1) & (row < source.height) & across)

    def split(self, size: Size, threads: int) -> TaskSplit:
        rows = max(size[0] // (16 * threads), 1)
        chunks = ceil_div(size[0], rows)
        groups = channel_groups(chunks, self.outputs // self.tile.channels, threads)
        return TaskSplit(chunks, rows, groups, 4 * self.outputs)
