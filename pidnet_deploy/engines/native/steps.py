"""Expressions to kernels and their operands."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pidnet_deploy.engines.native.values import Conv, Expression, Tensor, View, expect
from pidnet_deploy.kernels.cpu.direct import Direct
from pidnet_deploy.kernels.cpu.frame import Access, Kernel
from pidnet_deploy.kernels.cpu.product import Tile
from pidnet_deploy.kernels.cpu.stem import Stem
from pidnet_deploy.kernels.cpu.target import Target
from pidnet_deploy.kernels.cpu.terms import Output, Pointwise, Term
from pidnet_deploy.kernels.cpu.winograd import Winograd

_WINOGRAD_STRIDES = 32  # smaller maps have too few tiles to repay weights four times as large


def aligned(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Return zeros that start on a cache line."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 63, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


@dataclass
class Step:
    """A kernel, with what goes in its slots."""

    kernel: Kernel
    operands: list[View | NDArray[Any]]
    overwritable: list[Tensor]  # read only at the pixel and channel being written


@dataclass
class Program:
    """The steps so far, in order."""

    target: Target
    steps: list[Step] = field(default_factory=list)
    image: Tensor = field(default_factory=lambda: Tensor(3, 1))

    def store(self, parts: list[Expression], *, floats: bool = False) -> View:
        """Add the steps that put expressions side by side in memory, unless they are there."""
        first = parts[0]
        if len(parts) == 1 and first.op == "load" and first.view and not (floats and first.bytes):
            return first.view
        strides = {part.stride for part in parts}
        expect(first.stride and len(strides) == 1, "a map whose size is not the image's, halved")
        width, lanes = sum(part.width for part in parts), self.target.lanes
        expect(len(parts) == 1 or not any(p.width % lanes for p in parts), "maps of this width")
        form = None if floats or len({part.bytes for part in parts}) > 1 else first.bytes
        tensor = Tensor(width + -width % lanes, first.stride or 0, form)

        placed, start = [], 0
        by_width = defaultdict(list)
        for part in parts:
            placed.append((part, View(tensor, start, part.width)))
            start += part.width
            if conv := part.pending_conv():
                self.steps.append(_Assembly(self).conv_step(conv, *placed[-1]))
            else:
                by_width[part.width + -part.width % lanes].append(placed[-1])
        for padded, together in by_width.items():
            self.steps.append(_Assembly(self).pointwise_step(together, padded))
        for part, view in placed:
            if part.op != "load":
                part.become(view)
        return View(tensor, 0, width)


class _Assembly:
    """Numbers the operands of one step."""

    def __init__(self, program: Program) -> None:
        self._program, self._target = program, program.target
        self._operands: list[Any] = []
        self._terms: dict[Expression, Term] = {}
        self._whole: set[Tensor] = set()  # read away from the pixel being written
        self._conv_terms: dict[Conv, Term] = {}

    def pointwise_step(self, outputs: list[tuple[Expression, View]], width: int) -> Step:
        targets = [self._access(view) for _, view in outputs]
        terms = [self._stored(part, view.tensor) for part, view in outputs]
        return self._step(Pointwise(tuple(map(Output, targets, terms)), width))

    def conv_step(self, conv: Conv, result: Expression, view: View) -> Step:
        target, source = self._access(view), conv.source
        if source.view:
            self._whole.add(source.view.tensor)
            return self._step(
                self._conv(conv, self._access(source.view), result, target, view.tensor)
            )

        first = source.pending_conv()
        expect(first and first.source.op == "image", "this kind of stem")
        assert first is not None
        form = None if conv.weights.steps is None else source.bytes
        middle, pixels = Tensor(source.width, 2, form), first.source
        integer = first.weights.steps and pixels.bytes
        line = Access(0, 3, 1) if integer else Access(0, 12, 4)
        rows = Access(0, middle.channels * middle.item, middle.item)
        convs = (
            self._conv(first, line, source, rows, middle),
            self._conv(conv, rows, result, target, view.tensor),
        )
        image = Access(self._slot(View(self._program.image, 0, 3)), 3, 1)
        mean = self._constant(np.tile(np.asarray(pixels.values), self._target.lanes))
        fills = integer.zero if integer else 0, middle.fill
        return self._step(Stem(image, mean.slot, *convs, fills))

    def _step(self, kernel: Kernel) -> Step:
        views = [operand for operand in self._operands[1:] if isinstance(operand, View)]
        same = (view.tensor for view in views if view.width == view.tensor.channels)
        partial = {view.tensor for view in views if view.width != view.tensor.channels}
        return Step(kernel, self._operands, [t for t in same if t not in self._whole | partial])

    def _conv(
        self, conv: Conv, source: Access, result: Expression, target: Access, tensor: Tensor
    ) -> Any:
        """Choose a conv's kernel, and pack its weights."""
        weights: NDArray[Any] = conv.weights.values.astype(np.float32, copy=False)
        bias, term = conv.bias, Term("conv")
        if (steps := conv.weights.steps) and (form := conv.source.bytes) and source.item == 1:
            weights, scale = steps.integers, steps.scale * form.scale
            bias = bias - scale * form.zero * weights.sum((1, 2, 3), np.int64)
            term = Term("mul", (term, self._channels(scale)))
        self._conv_terms[conv] = Term("add", (term, self._channels(bias)))
        output = Output(target, self._stored(result, tensor))

        weights = np.pad(weights, [(0, -len(weights) % self._target.lanes), *[(0, 0)] * 3])
        outputs, inputs, size, _ = weights.shape
        tile, slot = Tile.fitting(outputs, self._target), self._slot(None)
        kernel: Direct | Winograd
        if (source.item, size, conv.stride) == (4, 3, 1) and tensor.stride <= _WINOGRAD_STRIDES:
            expect(inputs % self._target.lanes == 0, "maps of this width")
            kernel = Winograd(source, slot, output, inputs, outputs, tile)
        else:
            kernel = Direct(source, slot, output, inputs, outputs, size, conv.stride, tile)
        self._operands[slot] = _aligned_copy(kernel.pack(weights))
        return kernel

    def _stored(self, expression: Expression, tensor: Tensor) -> Term:
        """Return the term whose value goes into a tensor."""
        if not tensor.bytes:
            return self._term(expression)
        while expression.op == "quantise" or (expression.op == "relu" and not tensor.bytes.zero):
            expression = expression.args[0]  # storing a byte clamps it anyway
            if expression.op == "quantise" and expression.bytes != tensor.bytes:
                break
        term = Term("mul", (self._term(expression), self._scalar(1 / tensor.bytes.scale)))
        return Term("add", (term, self._scalar(tensor.bytes.zero))) if tensor.bytes.zero else term

    def _term(self, expression: Expression) -> Term:
        if expression not in self._terms:
            self._terms[expression] = self._translate(expression)
        return self._terms[expression]

    def _translate(self, expression: Expression) -> Term:
        op, view = expression.op, expression.view
        expect(op != "image", "arithmetic on the image")
        if expression.conv:
            return self._conv_terms[expression.conv]
        if expression.values is not None:
            return (
                self._scalar(expression.values)
                if op == "scalar"
                else self._channels(expression.values)
            )
        if view is None:
            args = tuple(map(self._term, expression.args))
            if op != "quantise":
                return Term(op, args, span=expression.span)
            # Nothing is stored here, so nothing is rounded. A range from zero still acts as a ReLU.
            from_zero = expression.bytes and not expression.bytes.zero and args[0].op != "relu"
            return Term("relu", args) if from_zero else args[0]
        if op != "load":
            self._whole.add(view.tensor)
        term = Term(op, (), self._access(view), expression.span)
        if form := view.tensor.bytes:
            term = Term("sub", (term, self._scalar(form.zero))) if form.zero else term
            term = Term("mul", (term, self._scalar(form.scale)))
        return term

    def _slot(self, operand: object) -> int:
        self._operands.append(operand)
        return len(self._operands) - 1

    def _access(self, view: View) -> Access:
        return Access(self._slot(view), view.tensor.channels * view.tensor.item, view.tensor.item)

    def _constant(self, values: ArrayLike) -> Access:
        flat = np.asarray(values, np.float32).ravel()
        return Access(
            self._slot(_aligned_copy(np.pad(flat, (0, -len(flat) % self._target.lanes)))), 0, 4
        )

    def _scalar(self, value: ArrayLike) -> Term:
        return Term("scalar", (), self._constant(value))

    def _channels(self, values: ArrayLike) -> Term:
        return Term("channels", (), self._constant(values))


def _aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy
