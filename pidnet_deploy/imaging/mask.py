"""Logits to a mask: bilinear upsampling and argmax, in one pass.

The full-size logits are never built. A cell is the set of output pixels between four logits.
Bilinear weights are convex, so a cell whose corners agree has that class throughout, and elsewhere
a class that loses to one other class at all four corners cannot win.
"""

from collections.abc import Callable
from functools import cache, lru_cache, reduce
from operator import and_, or_
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from pidnet_deploy.codegen.llvm import (
    BYTE,
    FLOAT,
    INT,
    INT32,
    POINTER,
    FunctionBuilder,
    Value,
    Variable,
    select,
)
from pidnet_deploy.codegen.machine_code import Function, host_function
from pidnet_deploy.core.errors import CheckError
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.images import Mask
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.reference import NOT_FINITE, Logits, logit_taps

_PIXELS_PER_THREAD = 2**18
_LANES = 8  # pixels of a row that are decided at once
_FLOATS, _IDS, _BYTES = (ir.VectorType(kind, _LANES) for kind in (FLOAT, INT32, BYTE))


def decode_mask(
    logits: Logits, placement: Placement, align_corners: bool, workers: Workers
) -> Mask:
    """Return the class of each of the image's pixels, from (classes, height, width) logits."""
    logits = np.asarray(logits, np.float32)
    rows, down = _cells(placement, 0, logits.shape[1], align_corners)
    columns, across = _cells(placement, 1, logits.shape[2], align_corners)
    height, width = placement.image
    mask, not_finite = np.empty((height, max(width, _LANES)), np.uint8), np.zeros(1, np.uint8)
    kernel, bands = _kernel(), len(rows) - 1

    def decode(part: int, parts: int) -> None:
        kernel(
            *(logits, *logits.shape, *logits.strides, rows, down, columns, across),
            *(len(columns) - 1, bands * part // parts, bands * (part + 1) // parts),
            *(mask, mask.shape[1], not_finite),
            np.empty(2 * len(columns) * (len(logits) + 1), np.float32),
            np.empty(len(logits), np.int64),
            np.empty(mask.shape[1] + _LANES, np.uint8),
        )

    workers.run(decode, mask.size // _PIXELS_PER_THREAD)
    if not_finite[0]:
        raise CheckError(NOT_FINITE)
    return mask if width >= _LANES else mask[:, :width].copy()


@lru_cache(maxsize=64)
def _cells(
    placement: Placement, axis: int, logits: int, align_corners: bool
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return the first pixel of each cell along an axis, and each pixel's interpolation weight."""
    first, _, weight = logit_taps(placement, axis, logits, align_corners)
    starts = np.searchsorted(first, np.arange(first[-1] + 2)).astype(np.int64)
    return starts, np.pad(weight, (0, _LANES))


class _Corner(NamedTuple):
    """One logit in the kernel's scratch memory: its winning class, and then each class's score."""

    address: Value

    def winner(self) -> Value:
        return self.address.load(INT32).cast("zext", INT)

    def score(self, index: Value) -> Value:
        return (self.address + index * 4 + 4).load(FLOAT)


class _MaskKernel:
    """Emits the kernel. A band is a row of cells."""

    def __init__(self, code: FunctionBuilder) -> None:
        self.code, parameters = code, code.parameters
        self.logits, self.classes, self.height, self.width, *self.strides = parameters[:7]
        self.rows, self.down, self.columns, self.across, self.cells = parameters[7:12]
        first, last, self.mask, self.mask_width, self.not_finite = parameters[12:17]
        self.scores, self.candidates, self.line = parameters[17:]
        for y in code.loop(first, last + 1):
            self.read_row(y)
            with code.if_(y > first):
                self.decode_band(y - 1)

    def corner(self, y: Value, x: Value) -> _Corner:
        """Two rows of logits are kept, by the parity of their number."""
        return _Corner(self.scores + ((y & 1) * (self.cells + 1) + x) * (self.classes + 1) * 4)

    def read_row(self, y: Value) -> None:
        """Copy a row, and find its winners. The last row and the last column are repeated."""
        code, (plane, row, pixel) = self.code, self.strides
        finite = Variable(code.constant(ir.IntType(1), 1))
        for x in code.loop(0, self.cells + 1):
            source = self.logits + y.at_most(self.height - 1) * row
            source += x.at_most(self.width - 1) * pixel
            target = self.corner(y, x).address
            top, winner = Variable(source.load(FLOAT)), Variable(code.integer(0))
            for index in code.loop(0, self.classes):
                (target + index * 4 + 4).store(value := (source + index * plane).load(FLOAT))
                winner.set(select(value > top.get(), index, winner.get()))
                top.set(top.get().at_least(value))
                finite.set(finite.get() & (value - value < 1))  # which is NaN unless it is finite
            target.store(winner.get().cast("trunc", INT32))
        with code.if_(finite.get().equals(0)):
            self.not_finite.store(code.constant(BYTE, 1))

    def decode_band(self, y: Value) -> None:
        """Fill each cell with its first corner's class, then mend those whose corners differ."""
        code = self.code
        top, bottom = _span(self.rows, y)
        with code.if_(top < bottom):
            for x in code.loop(0, self.cells):
                ids = self.corner(y, x).winner().cast("trunc", BYTE).splat(_LANES)
                for column in code.loop(*_span(self.columns, x), _LANES):
                    (self.line + column).store(ids)
            for row in code.loop(top, bottom):
                code.copy(self.mask + row * self.mask_width, self.line, self.mask_width)
            for x in code.loop(0, self.cells):
                corners = [
                    self.corner(y + below, x + right) for below in (0, 1) for right in (0, 1)
                ]
                first, *others = (corner.winner() for corner in corners)
                with code.if_(reduce(and_, map(first.equals, others)).equals(0)):
                    self.decode_cell(corners, top, bottom, *_span(self.columns, x))

    def list_candidates(self, corners: list[_Corner]) -> Value:
        """List the classes that may win somewhere in a cell, and return their number."""
        count = Variable(self.code.integer(0))
        rivals = [[corner.score(other.winner()) for corner in corners] for other in corners]
        for index in self.code.loop(0, self.classes):
            scores = [corner.score(index) for corner in corners]
            beaten = reduce(or_, (reduce(and_, map(Value.__lt__, scores, r)) for r in rivals))
            (self.candidates + count.get() * 8).store(index)
            count.set(count.get() + beaten.equals(0).cast("zext", INT))
        return count.get()

    def decode_cell(
        self, corners: list[_Corner], top: Value, bottom: Value, left: Value, right: Value
    ) -> None:
        """Interpolate the candidates' scores at each pixel."""
        code, count = self.code, self.list_candidates(corners)
        for start in code.loop(left, right, _LANES):
            column = start.at_most(self.mask_width - _LANES)
            lanes = Value(code, _IDS([*range(_LANES)]))
            low, high = ((x - column).cast("trunc", INT32).splat(_LANES) for x in (left - 1, right))
            inside, across = (
                (lanes > low) & (lanes < high),
                (self.across + column * 4).load(_FLOATS),
            )
            for row in code.loop(top, bottom):
                down = (self.down + row * 4).load(FLOAT)
                best, ids = Variable(code.constant(_FLOATS, -np.inf)), Variable(code.constant(_IDS))
                for place in code.loop(0, count):
                    index = (self.candidates + place * 8).load(INT)
                    a, b, c, d = (corner.score(index) for corner in corners)
                    first, second = a + down * (c - a), b + down * (d - b)
                    values = first.splat(_LANES) + across * (second - first).splat(_LANES)
                    winner = index.cast("trunc", INT32).splat(_LANES)
                    ids.set(select(values > best.get(), winner, ids.get()))
                    best.set(best.get().at_least(values))
                out = self.mask + row * self.mask_width + column
                out.store(select(inside, ids.get().cast("trunc", BYTE), out.load(_BYTES)))


def _span(starts: Value, cell: Value) -> tuple[Value, Value]:
    return (starts + cell * 8).load(INT), (starts + cell * 8 + 8).load(INT)


@cache
def _kernel() -> Callable[..., None]:
    parameters = POINTER, *[INT] * 6, *[POINTER] * 4, *[INT] * 3, POINTER, INT, *[POINTER] * 4
    return host_function(Function("mask", parameters, _MaskKernel))
