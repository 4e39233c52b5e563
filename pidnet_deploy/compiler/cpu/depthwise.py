"""Depthwise convs. Each lane is a channel, and bytes are multiplied as floats, which is exact."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.codegen.llvm import Value, Variable
from pidnet_deploy.compiler.cpu.kernel import Kernel, KernelArgs, TaskSplit
from pidnet_deploy.compiler.cpu.pointwise import store_tile
from pidnet_deploy.compiler.cpu.resize import RowCache, resized_terms
from pidnet_deploy.compiler.steps import ConvSpec
from pidnet_deploy.compiler.terms import Output, Term

_PIXELS = 8  # of a row, summed at once


@dataclass(frozen=True)
class Depthwise(Kernel):
    """A depthwise conv, and the pointwise terms that follow it."""

    conv: ConvSpec
    output: Output
    lanes: int

    @property
    def cached_resizes(self) -> list[Term]:
        return resized_terms([self.output])

    def pack(self, weights: NDArray[Any]) -> NDArray[np.float32]:
        """Order OIHW weights as (vector, tap, lane)."""
        return weights.reshape(-1, self.lanes, self.conv.size**2).swapaxes(1, 2).astype(np.float32)

    def emit(self, args: KernelArgs) -> None:
        code, output, channels = args.code, args.operands[0], self.conv.in_channels
        rows = RowCache(args, [self.output], args.scratch + 4 * channels)
        for y in code.loop(args.start, args.stop.at_most(output.height)):
            rows.fill(y)
            target = args.address(self.output.target, y, 0)
            for left in code.loop(0, output.width, _PIXELS):
                for channel in code.loop(0, channels, self.lanes):
                    totals = self._sums(args, y, left, channel)
                    sums = [lambda _, total=total: total.get() for total in totals]
                    place = target, y, left, output.width
                    store_tile(args, self.output, *place, [channel], sums, rows)

    def _sums(self, args: KernelArgs, y: Value, left: Value, channel: Value) -> list[Variable]:
        """Each input is loaded once, for all the taps of a row that read it."""
        source, slot, _, size, stride, dilation, _ = self.conv
        code, half = args.code, size // 2 * dilation
        totals = [Variable(code.constant(code.floats)) for _ in range(_PIXELS)]
        for down in code.loop(0, size):
            first = args.operands[slot].address + (channel * size + down * self.lanes) * (4 * size)
            weights = [(first + 4 * self.lanes * tap).load(code.floats) for tap in range(size)]
            row = y * stride + down * dilation - half
            for column in range((_PIXELS - 1) * stride + 2 * half + 1):
                readers = [
                    (total, weight)
                    for pixel, total in enumerate(totals)
                    for tap, weight in enumerate(weights)
                    if pixel * stride + tap * dilation == column
                ]
                if readers:
                    value = args.load(source, row, left * stride + (column - half), channel)
                for total, weight in readers:
                    total.set(total.get() + value * weight)
        return totals

    def split(self, size: Size, threads: int) -> TaskSplit:
        return super().split(size, threads)._replace(scratch_bytes=4 * self.conv.in_channels)
