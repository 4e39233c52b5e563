"""The matrix product (GEMM) inside every conv, with its sums held in registers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from pidnet_deploy.codegen.llvm import BYTE, FLOAT, INT32, FunctionBuilder, Value, Variable
from pidnet_deploy.codegen.target import LINE, Target
from pidnet_deploy.compiler.cpu.kernel import ceil_div

_MOST_ROWS = 16
MAX_WEIGHT_WITHOUT_VNNI = 64  # two products are added in 16 bits, and 2 * 255 * 64 fits
_SPARE_WITHOUT_VNNI = 4  # registers, for those 16-bit sums
_PAIRWISE_PRODUCTS = {  # by lanes; each multiplies, and adds neighbours in twice the bits
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}


class Tile(NamedTuple):
    """The outputs that are summed at once: `rows` pixels by `vectors` vectors of channels."""

    rows: int
    vectors: int
    lanes: int

    @classmethod
    def fitting(cls, channels: int, target: Target, integer: bool) -> "Tile":
        """Return the squarest tile that divides the channels."""
        choices = (4, 3, 2, 7, 1) if target.accumulators == 24 else (2, 1)
        vectors = next(n for n in choices if channels // target.lanes % n == 0)
        spare = _SPARE_WITHOUT_VNNI if integer and not target.vnni else 0
        return cls(min((target.accumulators - spare) // vectors, _MOST_ROWS), vectors, target.lanes)

    @property
    def channels(self) -> int:
        """Return the width of one block of channels."""
        return self.vectors * self.lanes

    def pack(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Order (outputs, runs, run length) weights as `GemmMicrokernel` reads them.

        A lane holds four bytes: one float, or four neighbouring int8 weights.
        """
        lane = 4 // weights.itemsize
        if missing := -weights.shape[2] % lane:
            weights = np.pad(weights, ((0, 0), (0, 0), (0, missing)))
        return weights.reshape(len(weights) // self.channels, self.channels, -1, lane).swapaxes(
            1, 2
        )


class GemmMicrokernel:
    """Sums of inputs times weights: floats, or unsigned bytes by signed ones."""

    def __init__(self, code: FunctionBuilder, tile: Tile, integer: bool) -> None:
        self._code, self._tile, self._integer = code, tile, integer
        self._lane = INT32 if integer else FLOAT
        zero = code.constant(code.vector(self._lane))
        self._sums = [[Variable(zero) for _ in range(tile.vectors)] for _ in range(tile.rows)]

    def add(
        self,
        inputs: Value,
        pitch: int,
        weights: Value,
        lanes: int,
        prefetch: Sequence[tuple[Value, int]] = (),
    ) -> None:
        """Add a run of `lanes` four-byte inputs for each row. Rows are `pitch` bytes apart.

        `prefetch` lists memory, by address and length, to fetch a little at a time meanwhile.
        """
        code, size = self._code, 4 * self._tile.lanes
        unrolled = lanes if lanes <= 9 else next(n for n in (4, 3, 2, 1) if lanes % n == 0)
        if self._integer and not code.target.vnni and lanes % 2 == 0:
            unrolled = 2  # in a longer body, LLVM reorders the integer sums and spills them
        for index in code.loop(0, lanes // unrolled):
            run = inputs + index * (4 * unrolled)
            block = weights + index * (unrolled * self._tile.vectors * size)
            for address, length in prefetch:
                lines = ceil_div(length, LINE * (lanes // unrolled))
                for line in range(lines):
                    code.prefetch(address + (index * lines + line) * LINE)
            for k in range(unrolled):
                columns = [
                    (block + (k * self._tile.vectors + n) * size).load(code.vector(self._lane))
                    for n in range(self._tile.vectors)
                ]
                for row, sums in enumerate(self._sums):
                    value = (run + (row * pitch + 4 * k)).load(self._lane).splat()
                    for total, column in zip(sums, columns, strict=True):
                        total.set(self._multiply_add(total.get(), value, column))

    def add_three_taps(
        self, inputs: Value, pitch: int, stride: int, weights: Value, lanes: int
    ) -> None:
        """Add one row of a 3x3 conv's taps, each a run of `lanes`. Pixels are `pitch` bytes apart.

        An input is loaded once for all the taps that read it. A tile of few channels has too few
        products for each load to keep up otherwise.
        """
        code, vectors, size = self._code, self._tile.vectors, 4 * self._tile.lanes
        for k in code.loop(0, lanes):
            run, block = inputs + k * 4, weights + k * (vectors * size)
            columns = [
                [
                    (block + (tap * lanes * vectors + n) * size).load(code.vector(self._lane))
                    for n in range(vectors)
                ]
                for tap in range(3)
            ]
            for pixel in range((self._tile.rows - 1) * stride + 3):
                value = (run + pixel * pitch).load(self._lane).splat()
                for tap in range(3):
                    row, between = divmod(pixel - tap, stride)
                    if not between and 0 <= row < self._tile.rows:
                        for total, column in zip(self._sums[row], columns[tap], strict=True):
                            total.set(self._multiply_add(total.get(), value, column))

    def result(self, row: int, vector: int) -> Value:
        """Return finished sums, as floats."""
        total = self._sums[row][vector].get()
        return total.cast("sitofp", FLOAT) if self._integer else total

    def _multiply_add(self, total: Value, value: Value, column: Value) -> Value:
        if not self._integer:
            return total + value * column
        code, lanes = self._code, self._tile.lanes
        if code.target.vnni:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
            return code.call(name, total.raw.type, total, value, column)
        bytes_, words = ir.VectorType(BYTE, 4 * lanes), ir.VectorType(ir.IntType(16), 2 * lanes)
        operands = (Value(code, code.builder.bitcast(x.raw, bytes_)) for x in (value, column))
        by_bytes, by_words = _PAIRWISE_PRODUCTS[lanes]
        pairs = code.call(by_bytes, words, *operands)
        return total + code.call(by_words, total.raw.type, pairs, code.constant(words, 1))
