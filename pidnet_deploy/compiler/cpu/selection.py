"""Kernel selection: each step's CPU kernel, with its weights packed for that kernel."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import DEFAULT_SIZE
from pidnet_deploy.compiler.cpu.direct import Direct
from pidnet_deploy.compiler.cpu.gemm import Tile
from pidnet_deploy.compiler.cpu.kernel import Kernel
from pidnet_deploy.compiler.cpu.pointwise import Pointwise
from pidnet_deploy.compiler.cpu.stem import CopyImage, Stem
from pidnet_deploy.compiler.cpu.target import Target
from pidnet_deploy.compiler.cpu.winograd import Winograd
from pidnet_deploy.compiler.ir import UnsupportedNodeError
from pidnet_deploy.compiler.steps import Buffer, Program, Step, View
from pidnet_deploy.compiler.terms import Access, Output, Term

_WINOGRAD_MAX_STRIDE = 32  # smaller maps have too few tiles to repay weights four times as large
_UNUSED = np.zeros(1, np.float32)  # in the slot of a map that is never built


class Launch(NamedTuple):
    """A kernel, and the step whose operands it is called with."""

    kernel: Kernel
    step: Step


def select_kernels(program: Program, target: Target) -> list[Launch]:
    """Return the launches that run a program, in order."""
    image, mean = program.image, np.tile(program.mean, target.lanes)
    launches = [_select(step, image, target) for step in program.steps]
    if stem := _fused_stem(launches, image, mean):
        return [stem, *launches[2:]]
    # Convs need a border around their input, which the caller's image lacks.
    copy = View(replace(image), 0, 3)
    output = Output(Access(0), Term("load", source=Access(1)))
    result = [
        Launch(CopyImage(1, 2, image.itemsize), Step((copy, View(image, 0, 3), mean), (output,)))
    ]
    for kernel, step in launches:
        if step.conv and image in step.inputs:
            step = step.with_operands({step.conv.source.slot: copy})
        result.append(Launch(kernel, step))
    return result


def _select(step: Step, image: Buffer, target: Target) -> Launch:
    channels, conv = step.view(0).channels, step.conv
    if conv is None:
        return Launch(Pointwise(step.outputs, channels), step)
    if conv.source.itemsize == 1 and not target.vnni:
        raise UnsupportedNodeError(step.output.name, "INT8 needs VNNI, which this processor lacks")
    heights = [buffer.shape((1, *DEFAULT_SIZE))[1] for buffer in (image, step.output)]
    suits_winograd = (
        (conv.source.itemsize, conv.size, conv.stride) == (4, 3, 1)
        and conv.inputs % target.lanes == 0
        and heights[0] <= _WINOGRAD_MAX_STRIDE * heights[1]
    )
    common = conv.source, conv.weights, step.outputs[0], conv.inputs, channels
    tile = Tile.fitting(channels, target)
    kernel = (
        Winograd(*common, tile) if suits_winograd else Direct(*common, conv.size, conv.stride, tile)
    )
    return Launch(kernel, step.with_operands({conv.weights: kernel.pack(step.array(conv.weights))}))


def _fused_stem(launches: list[Launch], image: Buffer, mean: NDArray[Any]) -> Launch | None:
    """Join the first two launches, if they form a `Stem` whose inputs nothing else reads."""
    if len(launches) < 2:
        return None
    (first, first_step), (second, second_step), *later = launches
    if not (isinstance(first, Direct) and isinstance(second, Direct)):
        return None
    middle = first_step.output
    read = [view for view in second_step.operands[1:] if isinstance(view, View)]
    if (
        {(conv.size, conv.stride) for conv in (first, second)} != {(3, 2)}
        or read != [first_step.view(0)]
        or any({image, middle} & {*step.inputs} for _, step in later)
    ):
        return None
    operands = second_step.with_operands({second.source.slot: _UNUSED}).operands
    copy = CopyImage(first.source.slot, len(first_step.operands), image.itemsize)
    kernel = Stem(copy, first, second, len(operands), (image.zero_point, middle.zero_point))
    operands += (*first_step.with_operands({0: _UNUSED}).operands, mean)
    return Launch(kernel, replace(second_step, operands=operands))
