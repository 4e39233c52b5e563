"""Choosing each step's CPU kernel, and packing its weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.compiler.cpu.direct import Direct
from pidnet_deploy.compiler.cpu.frame import Kernel
from pidnet_deploy.compiler.cpu.pointwise import Pointwise
from pidnet_deploy.compiler.cpu.product import Tile
from pidnet_deploy.compiler.cpu.stem import Stem
from pidnet_deploy.compiler.cpu.target import LINE, Target
from pidnet_deploy.compiler.cpu.winograd import Winograd
from pidnet_deploy.compiler.program import Assembly, Program
from pidnet_deploy.compiler.terms import Access, Output, Term
from pidnet_deploy.compiler.values import Conv, Expression, Tensor, View, expect

_WINOGRAD_STRIDES = 32  # smaller maps have too few tiles to repay weights four times as large


def aligned(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Return zeros that start on a cache line."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + LINE, np.uint8)
    start = -raw.ctypes.data % LINE
    return raw[start : start + size].view(dtype).reshape(shape)


@dataclass
class Step:
    """A kernel, with what goes in its slots."""

    kernel: Kernel
    operands: list[View | NDArray[Any]]
    overwritable: set[Tensor]  # inputs that are read only at the pixel and channel being written


class CpuAssembly(Assembly[Step]):
    """Makes one step for one target."""

    def __init__(self, program: Program[Step], target: Target) -> None:
        super().__init__(program)
        self._target = target

    def pointwise_step(self, parts: list[tuple[Expression, View]]) -> Step:
        outputs = self.outputs(parts)
        return self._step(Pointwise(outputs, self.program.padded(parts[0][1].width)))

    def conv_step(self, conv: Conv, result: Expression, view: View) -> Step:
        target, source = self.access(view), conv.source
        if source.view:
            kernel = self._conv(conv, self.access(source.view), result, target, view.tensor)
            leaves = (leaf for leaf in kernel.output.term.leaves() if leaf.op == "load")
            return self._step(kernel, [leaf.source.slot for leaf in leaves])

        first = source.pending_conv()
        expect(first and first.source.op == "image", "this kind of stem")
        assert first is not None
        middle = Tensor(source.width, 2, source.bytes if conv.weights.steps else None)
        integer = first.weights.steps and first.source.bytes
        line, rows = Access(0, 3, 1 if integer else 4), Access(0, middle.channels, middle.item)
        convs = (
            self._conv(first, line, source, rows, middle),
            self._conv(conv, rows, result, target, view.tensor),
        )
        image = Access(self.slot(View(self.program.image, 0, 3)), 3, 1)
        means = self.channels(np.tile(np.asarray(first.source.values), self._target.lanes))
        fills = integer.zero if integer else 0, middle.fill
        return self._step(Stem(image, means.source.slot, *convs, fills))

    def _step(self, kernel: Kernel, residuals: Iterable[int] = ()) -> Step:
        views = {n: view for n, view in enumerate(self.operands) if isinstance(view, View)}
        whole = {n for n in residuals if views[n].width == views[n].tensor.channels}
        others = {view.tensor for n, view in views.items() if n not in whole}
        operands = [views.get(n) or _aligned_copy(x) for n, x in enumerate(self.operands)]
        return Step(kernel, operands, {views[n].tensor for n in whole} - others)

    def _conv(
        self, conv: Conv, source: Access, result: Expression, target: Access, tensor: Tensor
    ) -> Any:
        weights: NDArray[Any] = conv.weights.values.astype(np.float32, copy=False)
        bias, term = conv.bias, Term("conv")
        if (steps := conv.weights.steps) and (form := conv.source.bytes) and source.item == 1:
            weights, scale = steps.integers, steps.scale * form.scale
            bias = bias - scale * form.zero * weights.sum((1, 2, 3), np.int64)
            term = Term("mul", (term, self.channels(scale)))
        self.conv_terms[conv] = Term("add", (term, self.channels(bias)))
        output = Output(target, self.stored(result, tensor))

        weights = np.pad(weights, [(0, -len(weights) % self._target.lanes), *[(0, 0)] * 3])
        outputs, inputs, size, _ = weights.shape
        tile, slot = Tile.fitting(outputs, self._target), self.slot(None)
        kernel: Direct | Winograd
        if (source.item, size, conv.stride) == (4, 3, 1) and tensor.stride <= _WINOGRAD_STRIDES:
            expect(inputs % self._target.lanes == 0, "maps of this width")
            kernel = Winograd(source, slot, output, inputs, outputs, tile)
        else:
            kernel = Direct(source, slot, output, inputs, outputs, size, conv.stride, tile)
        self.operands[slot] = kernel.pack(weights)
        return kernel


def _aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy
