"""ONNX's Q/DQ nodes become quantised maps, and convs of those get their integer weights."""

import numpy as np

from pidnet_deploy.compiler import ops
from pidnet_deploy.compiler.ir import Graph, Node, QuantParams, UnsupportedNodeError, make_node
from pidnet_deploy.compiler.passes.constants import constant, evaluate


def fold_qdq(graph: Graph) -> Graph:
    """Replace each pair on a map with one `Quantize`. Those on weights are left to be folded."""
    from_image: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, ops.Input) or not from_image.isdisjoint(node.inputs):
            from_image.add(node)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node not in from_image or not inputs:
            return None
        x = inputs[0]
        if isinstance(node.op, ops.DequantizeLinear):
            if not isinstance(x.op, ops.QuantizeLinear) or quant_params(x) != quant_params(node):
                raise UnsupportedNodeError(node.name, "it does not undo a QuantizeLinear before it")
            return quantize(x.name, x.inputs[0], quant_params(x))
        if node.op == ops.ToFloat() and x.type.quant:  # its readers get one back if they need it
            return x
        if any(isinstance(source.op, ops.QuantizeLinear) for source in inputs):
            raise UnsupportedNodeError(node.name, "it reads integers that are not dequantised")
        padded_mean = isinstance(node.op, ops.Pool) and node.op.window % 2 and not node.op.maximum
        if not (x.type.quant and (padded_mean or isinstance(node.op, ops.Conv))):
            return None
        if isinstance(node.op, ops.Conv) and (conv := _integer_conv(node, x)):
            return conv
        # Float weights need floats, and so does a mean whose padding is 0, not the zero point.
        return make_node(node.name, node.op, make_node(x.name, ops.ToFloat(), x), *inputs[1:])

    return graph.rewrite(rule)


def quant_params(node: Node) -> QuantParams:
    """Return a Q or DQ node's parameters, with int8 moved up by 128: VNNI takes unsigned inputs."""
    scale, zero = (evaluate(parameter, node) for parameter in node.inputs[1:])
    if scale.size != 1 or zero.size != 1 or not 0 < scale.item() < np.inf:
        raise UnsupportedNodeError(node.name, "a map must be quantised with one positive scale")
    return QuantParams(scale.item(), zero.item() + (128 if zero.dtype == np.int8 else 0))


def quantize(name: str, x: Node, params: QuantParams | None) -> Node:
    """Return `x` quantised, unless it is already or there are no `params`."""
    if params is None or x.type.quant == params:
        return x
    if isinstance(x.op, ops.Image) and not x.type.quant:
        # TensorRT's form rounds the pixels again, to steps of 128/127. That is left out.
        low, high = (params.scale * (byte - params.zero_point) for byte in (0, 255))
        if params.scale < 1.01 and low <= -max(x.op.mean) and high >= 255 - min(x.op.mean):
            return x
    return make_node(name, ops.Quantize(params), x)


def _integer_conv(conv: Node, x: Node) -> Node | None:
    """Return the conv with int8 weights, if they have no zero point and a scale for each filter."""
    weights, bias = conv.inputs[1:]
    if not isinstance(weights.op, ops.DequantizeLinear):
        return None
    integers, scales, zero = (evaluate(source, conv) for source in weights.inputs)
    per_filter = weights.op.axis % 4 == 0 and scales.shape == (len(integers),)
    if integers.dtype != np.int8 or zero.any() or not (per_filter or scales.size == 1):
        return None
    scales = np.broadcast_to(scales.ravel(), len(integers))
    integer_weights = constant(weights.name, integers, np.int8)
    return make_node(conv.name, conv.op, x, integer_weights, bias, constant(weights.name, scales))
