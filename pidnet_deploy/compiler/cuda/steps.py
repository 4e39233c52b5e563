"""A step on the GPU, and the ways in which it can be run."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor as Array

from pidnet_deploy.artifacts.card import Shape
from pidnet_deploy.compiler.cuda.finite import BLOCK, flag_not_finite
from pidnet_deploy.compiler.cuda.writer import ConvForm, Form, kernel
from pidnet_deploy.compiler.program import Assembly, Program
from pidnet_deploy.compiler.terms import Output, Term
from pidnet_deploy.compiler.values import Conv, Expression, Tensor, View, expect

LANES = 16  # the narrowest that a Triton product takes
_CONV_TILES = ((128, 128), (128, 64), (256, 32), (64, 64), (128, 32), (64, 32), (32, 32), (16, 32))
_TRIED = 3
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
            "num_warps": 8 if area > 128 * 64 else 4,
            "num_stages": 3 if area > 64 * 64 else 4,
        }


Option = Tile | None  # None is cuDNN


class Cudnn(NamedTuple):
    """The operands of a step that is just what cuDNN fuses: conv, bias, residual and ReLU."""

    bias: Array
    residual: View | None


@dataclass(eq=False)
class Step:
    """One launch."""

    form: Form
    operands: list[View | Array]
    cudnn: Cudnn | None = None
    planar: bool = False  # the logits are FP32 NCHW

    @property
    def source(self) -> str:
        """Return the Triton kernel's text, which also identifies the step's form."""
        return self.form.source(planar=self.planar)

    @property
    def output(self) -> Tensor:
        """Return the tensor that is written, perhaps only in part."""
        return self._view(0).tensor

    @property
    def inputs(self) -> list[Tensor]:
        """Return the tensors that are read, a conv's source first."""
        views = self.operands[len(self.form.outputs) :]
        return [view.tensor for view in views if isinstance(view, View)]

    def pixels(self, shape: Shape) -> int:
        """Count the output's pixels, for a batch of images."""
        return int(np.prod(self.output.shape(shape)[:3]))

    def options(self, shape: Shape, dtype: torch.dtype) -> list[Option]:
        """List the ways that are worth timing."""
        form = self.form
        widest = min(max(triton.next_power_of_2(form.width), LANES), 128)
        if form.conv is None:
            return [Tile(1, 64) if form.pools else Tile(_POINTWISE_VALUES // widest, widest)]
        if form.conv.means is not None:
            return [Tile(pixels, widest) for pixels in (128, 64)]
        tiles = [(pixels, min(channels, widest)) for pixels, channels in _CONV_TILES]
        tiles = [tile for tile in tiles if tile[0] <= 128 or widest <= 32]
        depths = 64, 32, 16
        if dtype == torch.float32:  # without tensor cores, larger tiles run out of registers
            tiles, depths = [tile for tile in tiles if tile[0] <= 64], (16, 16, 16)
        depth = next(depth for depth in depths if form.conv.inputs % depth == 0)
        choices = [Tile(*tile, depth) for tile in dict.fromkeys(tiles)]
        busy = [tile for tile in choices if self._programs(tile, shape) >= _ENOUGH_PROGRAMS]
        best = busy[:_TRIED] if len(busy) >= _TRIED else choices[-_TRIED:]
        return [None] * bool(self.cudnn) + [*best]

    def compile(self, tile: Tile, dtypes: dict[Tensor, torch.dtype]) -> Any:
        """Compile a kernel without running it."""
        kinds = [dtypes[x.tensor] if isinstance(x, View) else x.dtype for x in self.operands]
        return kernel(self.source).warmup(*kinds, 1, 1, 1, grid=(1,), **tile.settings())

    def run(self, tile: Tile, maps: dict[Tensor, Array], shape: Shape) -> None:
        """Launch the Triton kernel."""
        arrays = [
            maps[x.tensor][..., x.start :] if isinstance(x, View) else x for x in self.operands
        ]
        kernel(self.source)[(self._programs(tile, shape),)](*arrays, *shape, **tile.settings())

    def check_source(self, maps: dict[Tensor, Array], flag: Array) -> None:
        """Write NaN to `flag` if the conv's input is not finite. cuDNN's ReLU turns NaN into 0.

        The residual needs no check: its infinity passes the ReLU, and its NaN has come through the
        block's convs too.
        """
        source = maps[self.inputs[0]]
        flag_not_finite[(triton.cdiv(source.numel(), BLOCK),)](source, flag, source.numel(), BLOCK)

    def run_cudnn(self, maps: dict[Tensor, Array]) -> Array:
        """Launch cuDNN, which allocates its own output."""
        conv = self.form.conv
        assert conv is not None and self.cudnn is not None  # noqa: PT018
        bias, residual = self.cudnn
        x, weights = maps[self._view(conv.source.slot).tensor], self.operands[conv.weights]
        tensors = [array.permute(0, 3, 1, 2) for array in (x, weights) if isinstance(array, Array)]
        geometry = [conv.stride] * 2, [conv.size // 2] * 2, [1, 1], 1
        if residual:
            skip = maps[residual.tensor].permute(0, 3, 1, 2)
            out = torch.cudnn_convolution_add_relu(tensors[0], tensors[1], skip, 1, bias, *geometry)
        else:
            out = torch.cudnn_convolution_relu(tensors[0], tensors[1], bias, *geometry)
        return out.permute(0, 2, 3, 1).contiguous()  # which it already is, so nothing is copied

    def _programs(self, tile: Tile, shape: Shape) -> int:
        blocks = triton.cdiv(self.form.width, tile.channels)
        return int(triton.cdiv(self.pixels(shape), tile.pixels) * blocks)

    def _view(self, slot: int) -> View:
        view = self.operands[slot]
        assert isinstance(view, View)
        return view


class GpuAssembly(Assembly[Step]):
    """Makes one step, with its constants on the device."""

    def __init__(self, program: Program[Step], device: str, dtype: torch.dtype) -> None:
        super().__init__(program)
        self._device, self._dtype = device, dtype

    def pointwise_step(self, parts: list[tuple[Expression, View]]) -> Step:
        return self._step(self.outputs(parts), None)

    def conv_step(self, conv: Conv, result: Expression, view: View) -> Step:
        from_image = conv.source.op == "image"
        source = View(self.program.image, 0, 3) if from_image else self.program.store([conv.source])
        expect(not source.tensor.bytes and not view.tensor.bytes, "INT8")
        expect(from_image or source.width % LANES == 0, "maps of this width")
        weights = torch.tensor(conv.weights.values).permute(0, 2, 3, 1).contiguous()
        expect(weights.to(self._dtype).isinf().sum() == weights.isinf().sum(), "weights this large")
        target = self.access(view)
        form = ConvForm(
            self.access(source),
            self.slot(weights.to(self._device, self._dtype)),
            source.width,
            weights.shape[1],
            conv.stride,
            self.channels(np.asarray(conv.source.values)).source.slot if from_image else None,
        )
        sums = self.conv_terms[conv] = Term("add", (Term("conv"), self.channels(conv.bias)))
        term = self.stored(result, view.tensor)
        step = self._step((Output(target, term),), form)

        views = [view for view in self.operands if isinstance(view, View)]
        whole = not from_image and all(view.width == view.tensor.channels for view in views)
        bias = torch.tensor(conv.bias).to(self._dtype)
        if whole and weights.isfinite().all() and bias.isfinite().all():  # or cuDNN hides the NaN
            bias = bias.to(self._device)
            match term:
                case Term("relu", (inner,)) if inner == sums:
                    step.cudnn = Cudnn(bias, None)
                case Term("relu", (Term("add", (inner, Term("load") as skip)),)) if inner == sums:
                    step.cudnn = Cudnn(bias, self.operands[skip.source.slot])
        return step

    def _step(self, outputs: tuple[Output, ...], conv: ConvForm | None) -> Step:
        strides = {n: x.tensor.stride for n, x in enumerate(self.operands) if isinstance(x, View)}
        operands = [
            torch.from_numpy(x).to(self._device) if isinstance(x, np.ndarray) else x
            for x in self.operands
        ]
        return Step(Form(len(operands), strides, outputs, self.operands[0].width, conv), operands)
