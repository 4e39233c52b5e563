"""Rewrites of a Q/DQ graph, chiefly into the form that TensorRT needs.

ONNX Runtime runs a conv as INT8 only if its output is quantised too and its bias is an integer, so
the exported file is like that. TensorRT takes neither, nor unsigned values.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, helper

from pidnet_deploy.artifacts.onnx_file import IMAGE, prune
from pidnet_deploy.conversion.builder import Builder
from pidnet_deploy.conversion.graph import UseDef, rename, sort
from pidnet_deploy.conversion.splits import separate_convs


class QdqPair(NamedTuple):
    """The Q and DQ nodes around one activation."""

    quantise: NodeProto
    dequantise: NodeProto

    @property
    def output(self) -> str:
        """Name the dequantised value."""
        return self.dequantise.output[0]


def qdq_pairs(graph: GraphProto) -> list[QdqPair]:
    """List the quantised activations."""
    use_def = UseDef(graph)
    return [
        QdqPair(node, user)
        for node in graph.node
        if node.op_type == "QuantizeLinear" and node.input[0] not in use_def.constants
        for user in use_def.users[node.output[0]]
    ]


def bypass(graph: GraphProto, unwanted: Iterable[QdqPair]) -> None:
    """Leave these activations in float."""
    use_def = UseDef(graph)
    for pair in unwanted:
        source, output = pair.quantise.input[0], pair.output
        if _is_relu(use_def, pair):
            pair.dequantise.CopyFrom(helper.make_node("Relu", [source], [output], output))
        else:
            pair.dequantise.output[0] = f"{output}.unused"
            rename(graph, source, output)
    prune(graph)


def _is_relu(use_def: UseDef, pair: QdqPair) -> bool:
    """Say whether a ReLU was folded into a pair, whose range then starts at zero."""
    zero = use_def.constant(pair.quantise.input[2])
    already = use_def.producer[pair.quantise.input[0]].op_type == "Relu"
    return bool(zero.dtype == np.uint8 and zero == 0 and not already)


def _keep_only_conv_inputs(graph: GraphProto) -> None:
    """Keep only the pairs on an INT8 conv's input, and on the skip input of its addition."""
    use_def = UseDef(graph)

    def is_int8_conv(node: NodeProto) -> bool:
        return node.op_type == "Conv" and node.input[1] in use_def.producer

    def origin(name: str) -> NodeProto:
        while (node := use_def.producer[name]).op_type in ("QuantizeLinear", "DequantizeLinear"):
            if (name := node.input[0]) in use_def.constants:
                break
        return node

    def wanted(pair: QdqPair, user: NodeProto) -> bool:
        if user.op_type == "Add":
            is_skip = user.input[1] == pair.output and user.input[0] in use_def.producer
            return is_skip and is_int8_conv(origin(user.input[0]))
        return is_int8_conv(user)

    unwanted = [
        p for p in qdq_pairs(graph) if not any(wanted(p, user) for user in use_def.users[p.output])
    ]
    bypass(graph, unwanted)


def to_tensorrt_form(graph: GraphProto) -> None:
    """Make every Q/DQ signed with a zero point of 0, and leave the biases in float."""
    _keep_only_conv_inputs(graph)
    builder = Builder(graph)
    _quantise_pixels_as_floats(graph, builder)
    use_def = UseDef(graph)
    zero = builder.constant("int8.zero", 0, np.int8)
    for pair in qdq_pairs(graph):
        name = pair.output
        scale, old_zero = (use_def.constant(parameter) for parameter in pair.quantise.input[1:])
        if old_zero.dtype == np.uint8:
            if _is_relu(use_def, pair):
                pair.quantise.input[0] = builder.op("Relu", f"{name}.relu", pair.quantise.input[0])
            largest = max(int(old_zero), 255 - int(old_zero))
            signed = builder.constant(f"{name}.scale", scale * largest / 127)
            pair.quantise.input[1:] = pair.dequantise.input[1:] = [signed, zero]

    for node in [node for node in graph.node if node.op_type == "DequantizeLinear"]:
        if node.input[0] in use_def.constants:
            steps, scale = use_def.constant(node.input[0]), use_def.constant(node.input[1])
            values = steps * scale.reshape(-1, *[1] * (steps.ndim - 1))
            floats = builder.constant(f"{node.output[0]}.float", values)
            if steps.dtype == np.int8:  # a weight, which every release accepts behind a Q
                name = f"{node.output[0]}.int8"
                node.input[0] = builder.op("QuantizeLinear", name, floats, *node.input[1:], axis=0)
            else:
                for conv in use_def.users[node.output[0]]:
                    conv.input[2] = floats
    sort(graph)
    prune(graph)
    separate_convs(graph)


def _quantise_pixels_as_floats(graph: GraphProto, builder: Builder) -> None:
    """TensorRT reads uint8 only through a Cast."""
    use_def = UseDef(graph)
    node = use_def.users[IMAGE][0]
    if node.op_type == "DequantizeLinear":
        x = builder.op("Cast", "input.float", IMAGE, to=onnx.TensorProto.FLOAT)
        zero = builder.constant("input.zero", use_def.constant(node.input[2]))
        node.CopyFrom(helper.make_node("Sub", [x, zero], node.output, node.name))
