"""Kernel selection: each step's CPU kernel, with its weights packed for that kernel."""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import DEFAULT_SIZE
from pidnet_deploy.codegen.target import Target
from pidnet_deploy.compiler.cpu.alignment import aligned, aligned_copy
from pidnet_deploy.compiler.cpu.depthwise import Depthwise
from pidnet_deploy.compiler.cpu.direct import Direct
from pidnet_deploy.compiler.cpu.gemm import MAX_WEIGHT_WITHOUT_VNNI, Tile
from pidnet_deploy.compiler.cpu.kernel import Kernel
from pidnet_deploy.compiler.cpu.pointwise import Pointwise
from pidnet_deploy.compiler.cpu.stem import CopyImage, Stem
from pidnet_deploy.compiler.cpu.winograd import Winograd, tiles_along
from pidnet_deploy.compiler.ir import UnsupportedNodeError
from pidnet_deploy.compiler.steps import Buffer, Program, Step, View
from pidnet_deploy.compiler.terms import Access, Output, Term

_WINOGRAD_MAX_DOWNSAMPLING = 32  # smaller maps have too few tiles to repay 4 times the weights
_WINOGRAD_MAX_OVERHANG = 2  # a dilated conv's tiles, as a multiple of a plain one's
_UNUSED = aligned((1,), np.float32)  # holds the slot of a map that is never built


class Launch(NamedTuple):
    """A kernel, and the step whose operands it is called with."""

    kernel: Kernel
    step: Step


def select_kernels(program: Program, target: Target) -> list[Launch]:
    """Return the launches that run a program, in order."""
    image, mean = program.image, aligned_copy(np.tile(program.mean, target.lanes))
    launches = [_aligned(_select(step, image, target)) for step in program.steps]
    if stem := _fused_stem(launches, image, mean):
        return [stem, *launches[2:]]
    # Convs need a border around their input. `Memory` gives one to every buffer but the image.
    copy = View(Buffer("copy of the image", image.type), 0, 3)
    load = Term("load", source=Access(slot=1))
    copying = Step((copy, View(image, 0, 3), mean), (Output(Access(slot=0), load),))
    result = [Launch(CopyImage(image=1, mean=2, itemsize=image.itemsize), copying)]
    for kernel, step in launches:
        if step.conv and image in step.inputs:
            step = step.with_operands({step.conv.source.slot: copy})
        result.append(Launch(kernel, step))
    return result


def _select(step: Step, image: Buffer, target: Target) -> Launch:
    channels, conv = step.view(0).channels, step.conv
    if conv is None:
        return Launch(Pointwise(step.outputs, channels), step)
    is_fp32, weights = conv.source.itemsize == 4, step.array(conv.weights_slot)
    if conv.depthwise:
        depthwise = Depthwise(conv, step.outputs[0], target.lanes)
        return Launch(depthwise, step.with_operands({conv.weights_slot: depthwise.pack(weights)}))
    if not (is_fp32 or target.vnni) and np.abs(weights, dtype=int).max() > MAX_WEIGHT_WITHOUT_VNNI:
        raise UnsupportedNodeError(
            step.output.name, "weights of more than 7 bits need VNNI, which this processor lacks"
        )
    image_height, height = (buffer.shape((1, *DEFAULT_SIZE))[1] for buffer in (image, step.output))
    sides = step.output.shape((1, *DEFAULT_SIZE))[1:3]
    overhang = prod(tiles_along(side, conv.dilation) / tiles_along(side, 1) for side in sides)
    suits_winograd = (
        is_fp32
        and (conv.size, conv.stride) == (3, 1)
        and conv.in_channels % target.lanes == 0
        and image_height / height <= _WINOGRAD_MAX_DOWNSAMPLING
        and overhang <= _WINOGRAD_MAX_OVERHANG
    )
    common = conv.source, conv.weights_slot, step.outputs[0], conv.in_channels, channels
    tile = Tile.fitting(channels, target, integer=not is_fp32)
    skips = conv.dilation > 1 and step.view(conv.source.slot).buffer.zero_point == 0
    kernel = (
        Winograd(*common, tile, conv.dilation)
        if suits_winograd
        else Direct(*common, conv.size, conv.stride, tile, conv.dilation, skips)
    )
    return Launch(kernel, step.with_operands({conv.weights_slot: kernel.pack(weights)}))


def _aligned(launch: Launch) -> Launch:
    operands = enumerate(launch.step.operands)
    constants = {slot: aligned_copy(x) for slot, x in operands if not isinstance(x, View)}
    return Launch(launch.kernel, launch.step.with_operands(constants))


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
        {(conv.size, conv.stride, conv.dilation) for conv in (first, second)} != {(3, 2, 1)}
        or read != [first_step.view(0)]
        or any({image, middle} & {*step.inputs} for _, step in later)
    ):
        return None
    # The operands are the second conv's, then the first's, then the mean.
    second_operands = second_step.with_operands({second.source.slot: _UNUSED}).operands
    first_operands = first_step.with_operands({first.output.target.slot: _UNUSED}).operands
    copy = CopyImage(image=first.source.slot, mean=len(first_operands), itemsize=image.itemsize)
    kernel = Stem(copy, first, second, len(second_operands), (image.zero_point, middle.zero_point))
    return Launch(kernel, replace(second_step, operands=(*second_operands, *first_operands, mean)))
