"""The graph's operators, and the type of each one's result.

Arithmetic takes floats or quantised bytes, and gives floats.
"""

from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, Literal

from numpy.typing import NDArray

from pidnet_deploy.compiler.ir import Dim, DynamicDim, InvalidGraphError, Op, QuantParams, Type

Activation = Literal["clip", "hard_sigmoid", "hard_swish", "leaky_relu", "silu"]
Interpolation = Literal["half_pixel", "align_corners", "nearest"]


@dataclass(frozen=True)
class Input(Op):
    """The graph's input as ONNX declares it. `passes.image` turns it into an `Image`."""

    type: Type = field(repr=False)

    def infer(self, *inputs: Type) -> Type:
        return self.type


@dataclass(frozen=True)
class Image(Input):
    """The uint8 pixels as a map: floats with `mean` subtracted, or quantised bytes as they are."""

    mean: tuple[float, ...] = (0.0, 0.0, 0.0)


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """Weights, or any other values that are known before the image is."""

    values: NDArray[Any] = field(repr=False)

    def infer(self, *inputs: Type) -> Type:
        return Type(self.values.shape, self.values.dtype.type.__name__)


@dataclass(frozen=True)
class ToFloat(Op):
    """The same values as floats."""

    def infer(self, *inputs: Type) -> Type:
        return Type(inputs[0].shape)


@dataclass(frozen=True)
class Transpose(Op):
    """The axes in another order. Only the image's is compiled."""

    axes: tuple[int, ...]

    def infer(self, *inputs: Type) -> Type:
        _check(sorted(self.axes) == [*range(len(inputs[0].shape))], "its axes do not fit its input")
        return replace(inputs[0], shape=tuple(inputs[0].shape[axis] for axis in self.axes))


@dataclass(frozen=True)
class QuantizeLinear(Op):
    """ONNX's operator, from values, a scale and a zero point. `passes.qdq` removes it."""

    axis: int

    def infer(self, *inputs: Type) -> Type:
        return Type(inputs[0].shape, inputs[2].dtype)


@dataclass(frozen=True)
class DequantizeLinear(Op):
    """ONNX's operator, from integers, a scale and a zero point. `passes.qdq` removes it."""

    axis: int

    def infer(self, *inputs: Type) -> Type:
        return Type(inputs[0].shape)


@dataclass(frozen=True)
class Quantize(Op):
    """Values clamped and rounded to those that a byte can stand for."""

    params: QuantParams = field(repr=False)

    def infer(self, *inputs: Type) -> Type:
        return Type(_map(inputs[0]).shape, "uint8", self.params)


@dataclass(frozen=True)
class Elementwise(Op):
    """Arithmetic on each value, with NumPy's broadcasting."""

    kind: Literal["add", "sub", "mul", "relu", "sigmoid"] | Activation
    parameters: tuple[float, ...] = ()  # a clip's bounds, or ONNX's alpha and beta

    def infer(self, *inputs: Type) -> Type:
        _check(all(x.dtype == "float32" or x.quant for x in inputs), "it computes on integers")
        shape: list[Dim] = []
        for dims in zip_longest(*(x.shape[::-1] for x in inputs), fillvalue=1):
            lengths = {*dims} - {1} or {1}
            if len(lengths) > 1:
                raise InvalidGraphError(f"{inputs[0]} and {inputs[-1]} have different shapes")
            shape.insert(0, lengths.pop())
        return Type(tuple(shape))


@dataclass(frozen=True)
class Conv(Op):
    """A square conv, padded by half its extent, of a map, OIHW weights and a bias.

    On a quantised map the weights are int8, and a fourth input has each output channel's scale.
    """

    stride: int = 1
    groups: int = 1
    dilation: int = 1

    def infer(self, *inputs: Type) -> Type:
        x, weights, *vectors = inputs
        outputs = weights.shape[0]
        fits = weights.shape[1] == x.channels / self.groups
        fits &= isinstance(outputs, int) and outputs % self.groups == 0
        _check(fits and all(v == Type((outputs,)) for v in vectors), "its weights do not fit")
        expected = ("int8", 2) if x.quant else ("float32", 1)
        _check((weights.dtype, len(vectors)) == expected, "its weights have the wrong type")
        return Type((x.shape[0], outputs, *_downsampled(x, self.stride)))


@dataclass(frozen=True)
class Pool(Op):
    """A square window's mean or maximum.

    An odd window is padded by half its size, which counts as 0 in a mean. A window of 2 has no
    padding, and a stride of 2.
    """

    window: int  # 0 is the whole map
    stride: int = 1
    maximum: bool = False

    def infer(self, *inputs: Type) -> Type:
        size = _downsampled(inputs[0], self.stride) if self.window else (1, 1)
        if self.window == 2:
            size = tuple(dim // 2 for dim in _fixed_size(inputs[0]))
        _check(0 not in size, "its input is smaller than its window")
        return Type((*_map(inputs[0]).shape[:2], *size))


@dataclass(frozen=True)
class RowMean(Op):
    """The mean of each row."""

    def infer(self, *inputs: Type) -> Type:
        return Type((*_map(inputs[0]).shape[:3], 1))


@dataclass(frozen=True)
class DepthToSpace(Op):
    """Each pixel's channels, divided in order among a square of pixels. ONNX calls this DCR."""

    block: int

    def infer(self, *inputs: Type) -> Type:
        channels, rest = divmod(inputs[0].channels, self.block**2)
        _check(rest == 0, "its channels do not fill its blocks")
        size = (dim * self.block for dim in _fixed_size(inputs[0]))
        return Type((inputs[0].shape[0], channels, *size))


@dataclass(frozen=True)
class Resize(Op):
    """Bilinear resizing by either of two rules, or PyTorch's nearest-neighbour kind."""

    size: tuple[Dim, ...] = field(repr=False)
    mode: Interpolation = "half_pixel"

    def infer(self, *inputs: Type) -> Type:
        return Type((*_map(inputs[0]).shape[:2], *self.size))


@dataclass(frozen=True)
class ChannelSum(Op):
    """The sum of each pixel's channels."""

    def infer(self, *inputs: Type) -> Type:
        return _with_channels(Type(_map(inputs[0]).shape), 1)


@dataclass(frozen=True)
class Slice(Op):
    """The channels from `start` up to `stop`."""

    start: int
    stop: int

    def infer(self, *inputs: Type) -> Type:
        _check(0 <= self.start < self.stop <= inputs[0].channels, "it does not fit its input")
        return _with_channels(inputs[0], self.stop - self.start)


@dataclass(frozen=True)
class Concat(Op):
    """Maps joined along their channels. They stay bytes if all are quantised alike."""

    def infer(self, *inputs: Type) -> Type:
        parts = {_with_channels(x, sum(x.channels for x in inputs)) for x in inputs}
        _check(len({x.shape for x in parts}) == 1, "its inputs have different sizes")
        return parts.pop() if len(parts) == 1 else Type(parts.pop().shape)


# Operators that read other pixels than the one that they compute, so that their input is stored.
SPATIAL = Conv | Pool | RowMean | Resize | DepthToSpace


def _check(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidGraphError(problem)


def _map(x: Type) -> Type:
    _check(x.channels > 0, "its input has no channels")
    return x


def _fixed_size(x: Type) -> list[int]:
    size = [dim for dim in _map(x).shape[2:] if isinstance(dim, int)]
    _check(len(size) == 2, "it needs a fixed image size")
    return size


def _with_channels(x: Type, channels: int) -> Type:
    return replace(x, shape=(x.shape[0], channels, *x.shape[2:]))


def _downsampled(x: Type, stride: int) -> tuple[Dim, ...]:
    return tuple(
        -(-dim // stride) if isinstance(dim, int) else DynamicDim(dim.axis, dim.stride * stride)
        for dim in x.shape[2:]
    )
