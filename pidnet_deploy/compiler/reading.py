"""An ONNX graph to the steps that compute it.

Nodes build expressions. One is stored only when a conv, a resize or a pool needs it whole, or when
two users would otherwise repeat a conv. Everything between two convs thus fuses into one pass.
"""

from collections import Counter
from typing import Any, cast

import numpy as np
import onnx
from onnx import helper, numpy_helper

from pidnet_deploy.artifacts.onnx_file import IMAGE, LOGITS
from pidnet_deploy.compiler.program import Program
from pidnet_deploy.compiler.values import (
    WHOLE_IMAGE,
    Bytes,
    Constant,
    Conv,
    Expression,
    Steps,
    View,
    expect,
    load,
)

Parts = list[Expression]  # side by side along the channels
_SIZES = object()  # a shape, which is implied here by the strides


def read_graph(graph: onnx.GraphProto, program: Program[Any], classes: int) -> View:
    """Fill a program, and return where it leaves the logits."""
    reader = _Reader(program)
    values: dict[str, Any] = {t.name: Constant(numpy_helper.to_array(t)) for t in graph.initializer}
    values |= {IMAGE: [Expression("image", 3, 1, values=np.zeros(3, np.float32))], "": None}
    uses = Counter(name for node in graph.node if node.op_type != "Shape" for name in node.input)
    for node in graph.node:
        inputs = [values[name] for name in node.input]
        if node.op_type == "Shape" or any(x is _SIZES for x in inputs if node.op_type == "Concat"):
            values[node.output[0]] = _SIZES
            continue
        handler = getattr(reader, f"on_{node.op_type.lower()}", None)
        expect(handler and not node.domain, f"the operator {node.op_type}")
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        try:
            result = handler(*inputs, **attributes)  # type: ignore[misc]
        except (TypeError, ValueError, AttributeError):
            expect(False, f"this form of {node.op_type} ({node.name})")
        results = result if node.op_type == "Split" else [result]
        for name, value in zip(node.output, results, strict=True):
            shared = uses[name] > 1 and isinstance(value, list)
            if shared and any(part.pending_conv() for part in value):
                value = [load(program.store(value))]
            values[name] = value
    logits = program.store(values[LOGITS], floats=True)
    expect((logits.width, logits.tensor.stride) == (classes, 8), "logits unlike the card's")
    return logits


class _Reader:
    """One method for each operator. Their keywords are the attributes that are understood."""

    def __init__(self, program: Program[Any]) -> None:
        self.program = program

    def on_cast(self, x: Parts, *, to: int, saturate: int = 1) -> Parts:
        expect(to in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16), "a cast to integers")
        return x

    def on_transpose(self, x: Parts, *, perm: list[int]) -> Parts:
        expect(x[0].op == "image" and perm == [0, 3, 1, 2], "a transpose inside the network")
        return x

    def on_add(self, a: Parts | Constant, b: Parts | Constant) -> Parts:
        return self._binary("add", a, b)

    def on_mul(self, a: Parts | Constant, b: Parts | Constant) -> Parts:
        return self._binary("mul", a, b)

    def on_sub(self, a: Parts | Constant, b: Parts | Constant) -> Parts:
        if isinstance(a, list) and a[0].op == "image" and isinstance(b, Constant):
            means = np.resize(b.values, (max(b.values.size // 3, 1), 3)).astype(np.float32)
            expect((means == (mean := means[0])).all(), "a mean that varies across the image")
            return [Expression("image", 3, 1, values=a[0].values + mean)]
        return self._binary("sub", a, b)

    def on_relu(self, x: Parts) -> Parts:
        return [Expression("relu", part.width, part.stride, (part,)) for part in x]

    def on_sigmoid(self, x: Parts) -> Parts:
        return [Expression("sigmoid", part.width, part.stride, (part,)) for part in x]

    def on_reducesum(
        self, x: Parts, axes: Constant, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Parts:
        expect(keepdims and axes.values.tolist() == [1], "a sum over anything but channels")
        part = load(self.program.store(x)) if len(x) > 1 or x[0].pending_conv() else x[0]
        return [Expression("sum", 1, part.stride, (part,), span=part.width)]

    def on_concat(self, *inputs: Parts, axis: int) -> Parts:
        expect(axis == 1, "a concatenation of anything but channels")
        return [part for parts in inputs for part in parts]

    def on_split(self, x: Parts, widths: Constant, *, axis: int) -> list[Parts]:
        expect(axis == 1, "a split of anything but channels")
        return [[part] for part in self._slices(x, widths.values.tolist())]

    def on_resize(self, x: Parts, *sizes: object, **attributes: Any) -> Parts:
        how = (
            attributes.get("mode"),
            attributes.get("coordinate_transformation_mode", b"half_pixel"),
        )
        expect(how == (b"linear", b"half_pixel"), "this kind of resizing")
        view = self.program.store(x)
        return [Expression("up", view.width, None, view=view)]

    def on_globalaveragepool(self, x: Parts) -> Parts:
        view = self.program.store(x, floats=True)
        return [Expression("pool", view.width, WHOLE_IMAGE, view=view)]

    def on_averagepool(
        self, x: Parts, *, kernel_shape: list[int], strides: list[int], pads: list[int], **rest: Any
    ) -> Parts:
        half = strides[0]
        form = kernel_shape, strides, pads, rest.get("count_include_pad"), rest.get("ceil_mode", 0)
        expect(form == ([2 * half + 1] * 2, [half] * 2, [half] * 4, 1, 0), "this kind of pooling")
        view = self.program.store(x, floats=True)
        stride = view.tensor.stride * half
        return [Expression("pool", view.width, stride, view=view, span=kernel_shape[0])]

    def on_conv(
        self,
        x: Parts,
        weights: Constant,
        bias: Constant | None = None,
        *,
        group: int = 1,
        **rest: Any,
    ) -> Parts:
        outputs, inputs, size, _ = weights.values.shape
        stride = rest.get("strides", [1])[0]
        form = [
            rest.get(k, v)
            for k, v in (("strides", [1, 1]), ("pads", [0] * 4), ("dilations", [1, 1]))
        ]
        plain = form == [[stride] * 2, [size // 2] * 4, [1, 1]] and weights.values.shape[3] == size
        expect(plain and size in (1, 3) and stride in (1, 2), "this kind of conv")
        inner = x[0].pending_conv()
        if x[0].op == "image" or (inner and inner.source.op == "image"):  # the stem
            expect((len(x), group, size, stride) == (1, 1, 3, 2), "this kind of stem")
            sources = x
        else:
            sources = self._slices(x, [inputs] * group, floats=weights.steps is None)
        expect(sources[0].width == inputs, "a conv that does not fit its input")
        shifts = np.zeros(outputs) if bias is None else bias.values.reshape(outputs)
        parts = []
        for index, source in enumerate(sources):
            rows = slice(outputs // group * index, outputs // group * (index + 1))
            conv = Conv(source, weights.rows(rows), shifts[rows].astype(np.float32), stride)
            parts.append(Expression("conv", outputs // group, source.stride * stride, conv=conv))
        return parts

    def on_quantizelinear(
        self,
        x: Parts | Constant,
        scale: Constant,
        zero: Constant,
        *,
        axis: int = 1,
        saturate: int = 1,
    ) -> Parts | Constant:
        if isinstance(x, Constant):
            limits = np.iinfo(zero.values.dtype)
            steps = np.rint(x.values / _along(scale, axis, x)) + _along(zero, axis, x)
            return Constant(steps.clip(limits.min, limits.max).astype(zero.values.dtype))
        expect(zero.values.itemsize == 1, "activations of more than 8 bits")
        # Signed activations are stored with 128 added, as the dot product takes them.
        form = Bytes(scale.values.item(), zero.values.item() + 128 * (zero.values.dtype == np.int8))
        return [
            part
            if part.op == "image" or part.bytes == form
            else Expression("quantise", part.width, part.stride, (part,), bytes=form)
            for part in x
        ]

    def on_dequantizelinear(
        self, x: Parts | Constant, scale: Constant, zero: Constant | None = None, *, axis: int = 1
    ) -> Parts | Constant:
        zero = zero or Constant(np.zeros(()))
        if isinstance(x, Constant):
            factor = _along(scale, axis, x)
            values = (x.values.astype(np.float32) - _along(zero, axis, x)).astype(
                np.float32
            ) * factor
            usable = (
                x.values.dtype == np.int8 and not zero.values.any() and len(factor) >= factor.size
            )
            if not usable or x.values.ndim != 4:
                return Constant(values)
            return Constant(values, Steps(x.values, np.broadcast_to(factor.ravel(), len(values))))
        if x[0].op == "image" and x[0].values is not None and not x[0].values.any():
            form = Bytes(
                scale.values.item(), int(zero.values.item())
            )  # the pixels are the integers
            expect(form.scale == 1, "a scaled image")
            return [Expression("image", 3, 1, values=np.full(3, form.zero, np.float32), bytes=form)]
        return x

    def _slices(self, x: Parts, widths: list[int], floats: bool = False) -> Parts:
        view = self.program.store(x, floats=floats)
        expect(sum(widths) == view.width, "a conv or a split that does not fit its input")
        starts = (view.start + np.cumsum([0, *widths])).tolist()
        return [load(View(view.tensor, *span)) for span in zip(starts, widths, strict=False)]

    def _binary(self, op: str, a: Parts | Constant, b: Parts | Constant) -> Parts:
        if isinstance(a, Constant):
            a = _constants(a, b)
        elif isinstance(b, Constant):
            b = _constants(b, a)
        else:
            if len(a) > 1:
                a = [load(self.program.store(a))]
            if len(b) > 1 or (a[0].pending_conv() and b[0].pending_conv()):
                b = [load(self.program.store(b))]
        parts = []
        for left, right in zip(a, cast(Parts, b), strict=True):
            strides, widths = {left.stride, right.stride} - {None}, {left.width, right.width} - {1}
            expect(len(strides) <= 1 and len(widths) <= 1, "arithmetic on maps of different sizes")
            stride = left.stride or right.stride
            parts.append(Expression(op, max(left.width, right.width), stride, (left, right)))
        return parts


def _along(parameter: Constant, axis: int, x: Constant) -> Any:
    """Shape a scale or a zero point to broadcast along an axis of `x`."""
    shape = [-1 if index == axis else 1 for index in range(max(x.values.ndim, 1))]
    return parameter.values.reshape(shape)


def _constants(constant: Constant, partner: Any) -> Parts:
    """Divide a scalar, or a value for each channel, as `partner` is divided."""
    values = constant.values.astype(np.float32)
    if values.size == 1:
        return [Expression("scalar", 1, None, values=values.ravel()) for _ in partner]
    widths = [part.width for part in partner]
    expect(values.shape[-3:] == (sum(widths), 1, 1), "a constant that varies across the map")
    pieces = np.split(values.ravel(), np.cumsum(widths)[:-1])
    return [Expression("channels", len(piece), None, values=piece) for piece in pieces]
