"""Writing operators in the forms that INT8 and our compiler know. No result changes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from pidnet_deploy.artifacts.onnx_file import prune
from pidnet_deploy.conversion.builder import Builder
from pidnet_deploy.conversion.graph import UseDef, attributes, fixed_shapes, sort

_Node = onnx.NodeProto


def rewrite_operators(model: onnx.ModelProto, *, any_batch: bool) -> None:
    """Rewrite a simplified graph of a fixed size. With `any_batch`, no resize fixes the batch."""
    rewriter = _Rewriter(model, any_batch)
    for node in [*model.graph.node]:
        rule: Callable[[_Node], str | None] | None = getattr(rewriter, node.op_type.lower(), None)
        if rule and not node.domain and rewriter.is_map(node.input[0]) and (result := rule(node)):
            last = model.graph.node[-1]
            assert last.output[0] == result
            last.output[0], node.output[0] = node.output[0], result
    sort(model.graph)
    prune(model.graph)


class _Rewriter:
    """A method named after an operator edits its node, or appends others and returns the last."""

    def __init__(self, model: onnx.ModelProto, any_batch: bool) -> None:
        self._shapes, self._any_batch = fixed_shapes(model), any_batch
        self._use_def, self._builder = UseDef(model.graph), Builder(model.graph)

    def is_map(self, name: str) -> bool:
        return len(self._shapes.get(name, ())) == 4

    def reducemean(self, node: _Node) -> str | None:
        values = self._parameters(node)
        if not values or {*(values[0] % 4)} != {2, 3} or not attributes(node).get("keepdims", 1):
            return None
        return self._builder.op("GlobalAveragePool", f"{node.name}.pool", node.input[0])

    def batchnormalization(self, node: _Node) -> str | None:
        if len(node.output) > 1 or not (values := self._parameters(node)):
            return None
        scale, bias, mean, variance = (each.astype(np.float64)[:, None, None] for each in values)
        scale = scale / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
        scaled = self._with_constant("Mul", node, node.input[0], scale)
        return self._with_constant("Add", node, scaled, bias - mean * scale)

    def div(self, node: _Node) -> str | None:
        values = self._parameters(node)
        if not values or values[0].dtype != np.float32 or not values[0].all():
            return None
        return self._with_constant("Mul", node, node.input[0], 1 / values[0])

    def split(self, node: _Node) -> None:
        axis = attributes(node).get("axis", 0)
        if len(node.input) == 1 and all(map(self.is_map, node.output)):
            widths = (self._shapes[name][axis] for name in node.output)
            node.input.append(self._builder.integers(f"{node.name}.widths", *widths))
            _set_attributes(node, axis=axis)

    def maxpool(self, node: _Node) -> None:
        """Stop rounding the output's size up, where that adds no window."""
        found, sides = attributes(node), self._shapes[node.input[0]][2:]
        strides, pads = found.get("strides", [1, 1]), found.get("pads", [0] * 4)
        spans = np.add(sides, pads[:2]) + pads[2:] - found["kernel_shape"]
        if found.get("dilations", [1, 1]) == [1, 1] and not (spans % strides).any():
            _set_attributes(node, **found | {"ceil_mode": 0})

    averagepool = maxpool

    def depthtospace(self, node: _Node) -> None:
        """Reorder the conv before PyTorch's pixel shuffle, which then takes ONNX's first order."""
        found, conv = attributes(node), self._use_def.producer.get(node.input[0])
        if found.get("mode") != b"CRD" or conv is None or conv.op_type != "Conv":
            return
        values, alone = self._parameters(conv), len(self._use_def.users[node.input[0]]) == 1
        if values and alone and attributes(conv).get("group", 1) == 1:
            order = np.arange(len(values[0])).reshape(-1, found["blocksize"] ** 2).T.ravel()
            conv.input[1:] = [self._builder.constant(conv.input[1], v[order]) for v in values]
            _set_attributes(node, blocksize=found["blocksize"])

    def resize(self, node: _Node) -> None:
        """Give it sizes in place of scales, where those place every pixel alike."""
        x, found = node.input[0], attributes(node)
        source, target = self._shapes[x], self._shapes.get(node.output[0], ())
        rule = found.get("coordinate_transformation_mode")
        if source[:2] != target[:2] or "axes" in found or rule == b"tf_crop_and_resize":
            return
        if len(node.input) < 4 or not node.input[3]:
            known = node.input[2] in self._use_def.constants
            if not known or not np.allclose(self._use_def.constant(node.input[2]) * source, target):
                return
        if self._any_batch:
            size = self._builder.integers(f"{node.name}.size", *target[2:])
            sizes = self._builder.with_size(node.name, x, size)
        else:
            sizes = self._builder.integers(f"{node.name}.sizes", *target)
        node.input[:] = [x, "", "", sizes]
        if rule == b"pytorch_half_pixel" and min(target[2:]) > 1:
            _set_attributes(node, **found | {"coordinate_transformation_mode": "half_pixel"})

    def convtranspose(self, node: _Node) -> str | None:
        """Compute each place in a block of the output by a plain conv, and then interleave them."""
        found, values = attributes(node), self._parameters(node)
        stride, pad = found.get("strides", [1])[0], found.get("pads", [0])[0]
        source, target = self._shapes[node.input[0]], self._shapes.get(node.output[0], ())
        usual = {"group": 1, "dilations": [1, 1], "auto_pad": b"NOTSET", "output_shape": None}
        usual |= {"strides": [stride] * 2, "pads": [pad] * 4}
        if not values or any(found.get(key, value) != value for key, value in usual.items()):
            return None
        weights, *bias = values
        inputs, outputs, size, across = weights.shape
        if stride == 1 or size != across or target[2:] != tuple(n * stride for n in source[2:]):
            return None
        # Output pixel stride * y + place reads input pixel y + offset through this tap.
        reach = max((stride - 1 + pad) // stride, (size - 1 - pad) // stride)
        taps = np.arange(stride)[:, None] + pad - stride * np.arange(-reach, reach + 1)
        taps = np.where((taps >= 0) & (taps < size), taps, size)
        padded = np.pad(weights, ((0, 0), (0, 0), (0, 1), (0, 1)))
        blocks = padded[:, :, taps[:, None, :, None], taps[None, :, None, :]]
        kernel = [2 * reach + 1] * 2
        dense = blocks.transpose(2, 3, 1, 0, 4, 5).reshape(stride**2 * outputs, inputs, *kernel)
        builder, name = self._builder, node.name
        parameters = [builder.constant(f"{name}.weight", dense)]
        parameters += [builder.constant(f"{name}.bias", np.tile(b, stride**2)) for b in bias]
        form = {"kernel_shape": kernel, "pads": [reach] * 4}
        conv = builder.op("Conv", f"{name}.conv", node.input[0], *parameters, **form)
        return builder.op("DepthToSpace", f"{name}.blocks", conv, blocksize=stride)

    def _parameters(self, node: _Node) -> list[NDArray[Any]]:
        """Return the inputs after the first, if all are constants."""
        names = [*filter(None, node.input[1:])]
        known = all(name in self._use_def.constants for name in names)
        return [*map(self._use_def.constant, names)] if known else []

    def _with_constant(self, kind: str, node: _Node, x: str, values: NDArray[Any]) -> str:
        name = f"{node.name}.{kind.lower()}"
        return self._builder.op(kind, name, x, self._builder.constant(f"{name}.values", values))


def _set_attributes(node: _Node, **values: Any) -> None:
    del node.attribute[:]
    node.attribute.extend(onnx.helper.make_attribute(*pair) for pair in values.items())
