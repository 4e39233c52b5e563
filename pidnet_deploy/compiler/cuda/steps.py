"""A step on the GPU, and the ways in which it can be run."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from pidnet_deploy.artifacts.card import Shape
from pidnet_deploy.compiler.cuda.codegen import kernel_source, sized_slots, triton_kernel
from pidnet_deploy.compiler.cuda.finite import BLOCK, flag_not_finite
from pidnet_deploy.compiler.ir import UnsupportedNodeError
from pidnet_deploy.compiler.steps import Buffer, Program, Step, View
from pidnet_deploy.compiler.terms import MEANS, Term

LANES = 16  # the narrowest that a Triton product takes
_CONV_TILES = ((128, 128), (128, 64), (256, 32), (64, 64), (128, 32), (64, 32), (32, 32), (16, 32))
_TRIED = 3
_MOST_IDLE = 1 / 3  # of a layer's channels; beyond that, reading its input twice costs less
_ENOUGH_PROGRAMS = 96  # to keep most of a large GPU busy
_POINTWISE_VALUES = 2048


class Tile(NamedTuple):
    """What one Triton program computes."""

    pixels: int
    channels: int
    depth: int = 0  # input channels in one pass of a conv's loop

    def settings(self) -> dict[str, int]:
        """Return the launch's keyword arguments."""
        area = self.pixels * self.channels
        sizes = {"PIXELS": self.pixels, "CHANNELS": self.channels, "DEPTH": self.depth}
        return {
            **sizes,
            "enable_fp_fusion": True,  # Triton's default changes in 3.10
            "num_warps": 8 if area > 128 * 64 else 4,
            "num_stages": 3 if area > 64 * 64 else 4,
        }


Option = Tile | None  # None is cuDNN


class CudnnOperands(NamedTuple):
    """What cuDNN's fused conv takes beside its input and weights."""

    bias: Tensor
    residual: Buffer | None


class GpuStep:
    """A step with its constants on the device, and the ways in which it can be launched."""

    def __init__(self, step: Step, program: Program, device: str, dtype: torch.dtype) -> None:
        self.step, self.output, self.inputs = step, step.output, step.inputs
        if any(buffer.type.quant for buffer in (step.output, *step.inputs)):
            raise UnsupportedNodeError(step.output.name, "the cuda backend has no INT8 kernels")
        self._channels, self._reads_image = step.view(0).channels, program.image in step.inputs
        is_last = step is program.steps[-1]
        mean_slot = len(step.operands) if self._reads_image else None
        # The kernel's text also identifies the step's form, in the cache of tuning results.
        self.source = kernel_source(step, mean_slot, program.classes if is_last else None)
        self._sized = [step.view(slot).buffer for slot in sized_slots(step)]

        operands = [*step.operands, program.mean] if self._reads_image else [*step.operands]
        self.operands = [x if isinstance(x, View) else torch.tensor(x) for x in operands]
        self.cudnn = None
        if step.conv:
            exact = torch.tensor(step.array(step.conv.weights_slot)).permute(0, 2, 3, 1)
            self.operands[step.conv.weights_slot] = weights = exact.contiguous().to(dtype)
            if weights.isinf().sum() > exact.isinf().sum():
                raise UnsupportedNodeError(
                    step.output.name, f"its weights are too large for {dtype}"
                )
            own_kernel = is_last or self._reads_image or step.conv.depthwise
            if not own_kernel and weights.isfinite().all():
                self.cudnn = _cudnn_operands(step, device, dtype)
        self.operands = [x if isinstance(x, View) else x.to(device) for x in self.operands]

    def pixels(self, shape: Shape) -> int:
        """Count the output's pixels, for a batch of images."""
        return math.prod(self.output.shape(shape)[:3])

    def options(self, shape: Shape, dtype: torch.dtype) -> list[Option]:
        """List the ways that are worth timing."""
        conv, widest = self.step.conv, _tile_channels(self._channels)
        if conv is None or conv.depthwise:
            pools = any(term.op in MEANS for term in self.step.terms)  # one pixel at a time
            return [Tile(1, 64) if pools else Tile(_POINTWISE_VALUES // widest, widest)]
        if self._reads_image:
            return [Tile(pixels, widest) for pixels in (128, 64)]
        tiles = [(pixels, min(channels, widest)) for pixels, channels in _CONV_TILES]
        tiles = [tile for tile in tiles if tile[0] <= 128 or widest <= 32]
        depths = 64, 32, 16
        if dtype == torch.float32:  # without tensor cores, larger tiles run out of registers
            tiles, depths = [tile for tile in tiles if tile[0] <= 64], (16, 16, 16)
        depth = next(depth for depth in depths if conv.in_channels % depth == 0)
        choices = [Tile(*tile, depth) for tile in dict.fromkeys(tiles)]
        busy = [tile for tile in choices if self._programs(tile, shape) >= _ENOUGH_PROGRAMS]
        best = busy[:_TRIED] if len(busy) >= _TRIED else choices[-_TRIED:]
        if depth < depths[1] < conv.in_channels * conv.size**2:  # so try longer passes too
            best.append(best[0]._replace(depth=depths[1]))
        return [None, *best] if self.cudnn else [*best]

    def compile(self, tile: Tile, dtypes: dict[Buffer, torch.dtype]) -> Any:
        """Compile a kernel without running it."""
        kinds = [dtypes[x.buffer] if isinstance(x, View) else x.dtype for x in self.operands]
        sizes = self._sizes((1, 1, 1))
        return triton_kernel(self.source).warmup(*kinds, *sizes, grid=(1,), **tile.settings())

    def run(self, tile: Tile, maps: dict[Buffer, Tensor], shape: Shape) -> None:
        """Launch the Triton kernel."""
        tensors = [
            maps[x.buffer][..., x.start :] if isinstance(x, View) else x for x in self.operands
        ]
        launch = triton_kernel(self.source)[(self._programs(tile, shape),)]
        launch(*tensors, *self._sizes(shape), **tile.settings())

    def check_source(self, maps: dict[Buffer, Tensor], flag: Tensor) -> None:
        """Write NaN to `flag` if the conv's input is not finite. cuDNN's ReLU turns NaN into 0.

        The residual needs no check: its infinity passes the ReLU, and its NaN has come through the
        block's convs too.
        """
        source = maps[self.inputs[0]]
        flag_not_finite[(triton.cdiv(source.numel(), BLOCK),)](source, flag, source.numel(), BLOCK)

    def run_cudnn(self, maps: dict[Buffer, Tensor]) -> Tensor:
        """Launch cuDNN, which allocates its own output."""
        conv = self.step.conv
        assert conv is not None and self.cudnn is not None  # noqa: PT018
        bias, residual = self.cudnn
        operands = maps[self.inputs[0]], self.operands[conv.weights_slot]
        x, weights = (each.permute(0, 3, 1, 2) for each in operands if isinstance(each, Tensor))
        padding = conv.size // 2 * conv.dilation
        geometry = [conv.stride] * 2, [padding] * 2, [conv.dilation] * 2, 1
        if residual:
            skip = maps[residual].permute(0, 3, 1, 2)
            out = torch.cudnn_convolution_add_relu(x, weights, skip, 1, bias, *geometry)
        else:
            out = torch.cudnn_convolution_relu(x, weights, bias, *geometry)
        return out.permute(0, 2, 3, 1).contiguous()  # which it already is, so nothing is copied

    def _sizes(self, shape: Shape) -> list[int]:
        return [shape[0], *(side for buffer in self._sized for side in buffer.shape(shape)[1:3])]

    def _programs(self, tile: Tile, shape: Shape) -> int:
        blocks = triton.cdiv(self._channels, tile.channels)
        return int(triton.cdiv(self.pixels(shape), tile.pixels) * blocks)


def _tile_channels(channels: int) -> int:
    """Return the widest tile whose last block leaves few channels idle: 32 for 80, 64 for 176."""
    widths = 128, 64, 32, LANES
    return next(n for n in widths if -channels % n <= _MOST_IDLE * channels or n == LANES)


def _cudnn_operands(step: Step, device: str, dtype: torch.dtype) -> CudnnOperands | None:
    """Return them if the step is just what cuDNN fuses: conv, bias, any residual, and ReLU."""
    residual = None
    match step.outputs[0].term:
        case Term("relu", (Term("add", (Term("conv"), bias)),)):
            pass
        case Term(
            "relu", (Term("add", (Term("add", (Term("conv"), bias)), Term("load") as skip)),)
        ):
            residual = step.view(skip.source.slot).buffer
        case _:
            return None
    values = torch.tensor(step.array(bias.source.slot)).to(dtype)
    whole = all(view.whole for view in step.operands if isinstance(view, View))
    usable = whole and values.isfinite().all()  # cuDNN would hide a NaN
    return CudnnOperands(values.to(device), residual) if usable else None
