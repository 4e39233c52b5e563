"""Reading an ONNX graph as a typed graph, node for node, with no optimisation."""

import inspect
from collections.abc import Callable
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from pidnet_deploy.compiler import ops
from pidnet_deploy.compiler.ir import (
    Dim,
    DynamicDim,
    Graph,
    InvalidGraphError,
    Node,
    Op,
    Type,
    UnsupportedNodeError,
    make_node,
)

Dims = tuple[Dim, ...]  # the result of a Shape node, which is known without running the graph
_MAX_KERNEL = 7
_MAX_DILATION = 64
_INTERPOLATIONS: dict[tuple[bytes, bytes], ops.Interpolation] = {
    (b"linear", b"half_pixel"): "half_pixel",
    (b"linear", b"align_corners"): "align_corners",
    (b"nearest", b"asymmetric"): "nearest",
}
_ELEMENTWISE = ("Add", "Sub", "Mul", "Relu", "Sigmoid")


def from_onnx(graph: onnx.GraphProto) -> Graph:
    """Read a graph with one input and one output. FP16 is read as FP32: kernels set precision."""
    [image], [output] = graph.input, graph.output
    tensor = image.type.tensor_type
    shape = tuple(dim.dim_value or DynamicDim(axis) for axis, dim in enumerate(tensor.shape.dim))
    input_type = Type(shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type).name)
    values: dict[str, Any] = {"": None, image.name: make_node(image.name, ops.Input(input_type))}
    values |= {t.name: _NodeReader(t.name).read_constant(value=t) for t in graph.initializer}
    for node in graph.node:
        results = _read_node(node, [values[name] for name in node.input])
        values.update(zip(node.output, results, strict=False))
    nodes = [value for value in values.values() if isinstance(value, Node)]
    return Graph.of(*nodes, values[output.name])


def _read_node(node: onnx.NodeProto, inputs: list[Any]) -> list[Node | Dims]:
    while inputs and inputs[-1] is None:  # optional ones that are left out
        inputs.pop()
    kind = node.op_type
    reader = _NodeReader(node.name or node.output[0], kind, len(node.output))
    method = "read_elementwise" if kind in _ELEMENTWISE else f"read_{kind.lower()}"
    read = getattr(_NodeReader, method, None)
    if read is None or node.domain:
        raise UnsupportedNodeError(reader.name, f"the operator {kind} is not supported")
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if mismatch := _signature_mismatch(read, len(inputs), tuple(attributes)):
        raise UnsupportedNodeError(
            reader.name, f"this form of {kind} is not supported ({mismatch})"
        )
    computed = inputs[:1] if kind == "Resize" else [] if kind == "Concat" else inputs
    reader.require(not any(isinstance(x, tuple) for x in computed), "arithmetic on a shape")
    result = read(reader, *inputs, **attributes)
    return result if isinstance(result, list) else [result]


@cache
def _signature_mismatch(read: Callable[..., Any], inputs: int, keys: tuple[str, ...]) -> str | None:
    try:
        inspect.signature(read).bind("self", *range(inputs), **dict.fromkeys(keys))
    except TypeError as error:
        return str(error)
    return None


class _NodeReader:
    """A method for each ONNX operator. An attribute that its keywords do not list is refused."""

    def __init__(self, name: str, kind: str = "Constant", outputs: int = 1) -> None:
        self.name, self._kind, self._outputs = name, kind, outputs

    def require(self, condition: object, what: str) -> None:
        if not condition:
            raise UnsupportedNodeError(self.name, f"{what} is not supported")

    def read_constant(self, *, value: TensorProto) -> Node:
        values = numpy_helper.to_array(value)
        return self._constant(values.astype(np.float32) if values.dtype == np.float16 else values)

    def read_identity(self, x: Node) -> Node:
        return x

    def read_cast(self, x: Node, *, to: int, saturate: int = 1) -> Node:
        self.require(to in (TensorProto.FLOAT, TensorProto.FLOAT16), "a cast to this type")
        if x.type.dtype != "float32":
            return self._node(ops.ToFloat(), x)
        self.require(to == TensorProto.FLOAT, "rounding to FP16 inside the network")
        return x

    def read_transpose(self, x: Node, *, perm: list[int]) -> Node:
        return self._node(ops.Transpose(tuple(perm)), x)

    def read_elementwise(self, *inputs: Node) -> Node:
        kind: Any = self._kind.lower()
        return self._node(ops.Elementwise(kind), *inputs)

    def read_clip(self, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
        self.require(low and high, "a Clip with one bound")
        bounds = tuple(self._values(bound).item() for bound in (low, high) if bound)
        return self._node(ops.Elementwise("clip", bounds), x)

    def read_hardsigmoid(self, x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
        return self._node(ops.Elementwise("hard_sigmoid", (alpha, beta)), x)

    def read_hardswish(self, x: Node) -> Node:
        return self._node(ops.Elementwise("hard_swish", (1 / 6, 0.5)), x)

    def read_leakyrelu(self, x: Node, *, alpha: float = 0.01) -> Node:
        return self._node(ops.Elementwise("leaky_relu", (alpha,)), x)

    def read_depthtospace(self, x: Node, *, blocksize: int, mode: bytes = b"DCR") -> Node:
        self._require_defaults({"mode": mode}, mode=b"DCR")
        return self._node(ops.DepthToSpace(blocksize), x)

    def read_quantizelinear(
        self, x: Node, scale: Node, zero: Node | None = None, *, axis: int = 1, saturate: int = 1
    ) -> Node:
        zero = zero or self._constant(np.zeros((), np.uint8))
        self.require(zero.type.dtype in ("uint8", "int8"), f"quantising to {zero.type.dtype}")
        return self._node(ops.QuantizeLinear(axis), x, scale, zero)

    def read_dequantizelinear(
        self, x: Node, scale: Node, zero: Node | None = None, *, axis: int = 1
    ) -> Node:
        self.require(x.type.dtype in ("uint8", "int8", "int32"), f"dequantising {x.type.dtype}")
        zero = zero or self._constant(np.zeros((), x.type.dtype))
        return self._node(ops.DequantizeLinear(axis), x, scale, zero)

    def read_conv(
        self, x: Node, weights: Node, bias: Node | None = None, *, group: int = 1, **window: Any
    ) -> Node:
        kernel = [*weights.type.shape[2:]]
        dilation = [*window.get("dilations", ()), 1][0]
        self.require(0 < dilation <= _MAX_DILATION, f"a conv with a dilation of {dilation}")
        size, stride = self._square_window({"kernel_shape": kernel} | window, dilation)
        self.require(size % 2, f"a {size}x{size} conv")
        self.require(kernel == [size] * 2 and size <= _MAX_KERNEL, f"a {size}x{size} conv")
        self.require(stride in (1, 2), f"a conv with a stride of {stride}")
        self.require(group > 0, f"a conv with {group} groups")
        bias = bias or self._constant(np.zeros(weights.type.resolve((1, 1, 1))[0], np.float32))
        return self._node(ops.Conv(stride, group, dilation if size > 1 else 1), x, weights, bias)

    def read_averagepool(self, x: Node, *, count_include_pad: int = 0, **window: Any) -> Node:
        size, stride = self._square_window(window)
        self.require(count_include_pad or size <= 2, "pooling that does not count its padding")
        return self._node(ops.Pool(size, stride), x)

    def read_maxpool(self, x: Node, *, storage_order: int = 0, **window: Any) -> Node:
        size, stride = self._square_window(window)
        self.require(self._outputs == 1 and size <= _MAX_KERNEL, "max pooling of this kind")
        return self._node(ops.Pool(size, stride, maximum=True), x)

    def read_globalaveragepool(self, x: Node) -> Node:
        return self._node(ops.Pool(0), x)

    def read_resize(
        self,
        x: Node,
        roi: object = None,
        scales: object = None,
        sizes: Node | Dims | None = None,
        **attributes: Any,
    ) -> Node:
        mode = attributes.pop("mode", b"nearest")
        rule = attributes.pop("coordinate_transformation_mode", b"half_pixel")
        nearest = (rule, attributes.get("nearest_mode")) == (b"asymmetric", b"floor")
        self.require(
            mode == b"linear" or nearest, "resizing that is not bilinear, nor PyTorch's nearest,"
        )
        self.require(
            (mode, rule) in _INTERPOLATIONS, f"Resize with {rule.decode(errors='replace')}"
        )
        for unused in ("cubic_coeff_a", "nearest_mode", "extrapolation_value"):
            attributes.pop(unused, None)
        self._require_defaults(
            attributes,
            antialias=0,
            exclude_outside=0,
            keep_aspect_ratio_policy=b"stretch",
        )
        self.require(sizes is not None, "resizing by scales, in place of sizes,")
        shape = self._dims(sizes)
        valid = len(shape) == 4 and all(not isinstance(dim, int) or dim > 0 for dim in shape)
        self.require(valid and shape[:2] == x.type.shape[:2], "resizing the batch or the channels")
        return self._node(ops.Resize(shape[2:], _INTERPOLATIONS[mode, rule]), x)

    def read_reducesum(
        self, x: Node, axes: Node, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Node:
        self.require(self._dims(axes) in ((1,), (-3,)), "a sum over anything but the channels")
        self.require(keepdims, "a sum that drops its axis")
        return self._node(ops.ChannelSum(), x)

    def read_shape(self, x: Node, *, start: int = 0, end: int | None = None) -> Dims:
        return x.type.shape[start:end]

    def read_concat(self, *inputs: Any, axis: int) -> Node | Dims:
        if any(isinstance(x, tuple) or len(x.type.shape) == 1 for x in inputs):
            return tuple(dim for x in inputs for dim in self._dims(x))
        self.require(axis in (1, -3), "joining along anything but the channels")
        return self._node(ops.Concat(), *inputs)

    def read_split(self, x: Node, widths: Node, *, axis: int = 0) -> list[Node]:
        self.require(axis in (1, -3), "splitting anything but the channels")
        bounds = [*accumulate(self._dims(widths), initial=0)]
        fits = len(bounds) == self._outputs + 1 and x.type.shape[1:2] == (bounds[-1],)
        self.require(fits, "a split that does not fit its input")
        return [self._node(ops.Slice(start, stop), x) for start, stop in pairwise(bounds)]

    def _node(self, op: Op, *inputs: Node) -> Node:
        try:
            return make_node(self.name, op, *inputs)
        except InvalidGraphError as error:
            raise UnsupportedNodeError(self.name, str(error)) from error

    def _constant(self, values: NDArray[Any]) -> Node:
        return self._node(ops.Constant(values))

    def _values(self, node: Node) -> NDArray[Any]:
        if not isinstance(node.op, ops.Constant):
            raise UnsupportedNodeError(self.name, f"{self._kind} needs a constant as a parameter")
        return node.op.values

    def _dims(self, value: Any) -> tuple[Any, ...]:
        """Return a list of sizes or axes, which is a constant or comes from a Shape node."""
        if isinstance(value, tuple):
            return value
        known = isinstance(value.op, ops.Constant) and value.type.dtype == "int64"
        self.require(known, "a size or an axis that is computed")
        return tuple(value.op.values.ravel().tolist())

    def _square_window(self, attributes: dict[str, Any], dilation: int = 1) -> tuple[int, int]:
        """Return the size and stride of a window that is padded by half its extent, or is 2x2."""
        size, stride = [*attributes["kernel_shape"], 0][0], [*attributes.get("strides", ()), 1][0]
        valid = isinstance(size, int) and stride > 0 and (size % 2 or size == stride == 2)
        self.require(valid, "a window of this size")
        self._require_defaults(
            {"pads": [0] * 4} | attributes,
            kernel_shape=[size] * 2,
            strides=[stride] * 2,
            pads=[(size - 1) // 2 * dilation] * 4,
            dilations=[dilation] * 2,
            auto_pad=b"NOTSET",
            ceil_mode=0,
        )
        return size, stride

    def _require_defaults(self, attributes: dict[str, Any], **supported: object) -> None:
        for key, value in attributes.items():
            text = value.decode(errors="replace") if isinstance(value, bytes) else value
            self.require(value == supported.get(key), f"{self._kind} with {key} {text}")
