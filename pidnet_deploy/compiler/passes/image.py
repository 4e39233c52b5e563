"""The nodes from the uint8 NHWC input to NCHW become one `Image`, which convs read directly."""

import numpy as np

from pidnet_deploy.compiler import ops
from pidnet_deploy.compiler.ir import Graph, Node, Type, UnsupportedNodeError, make_node
from pidnet_deploy.compiler.passes.constants import evaluate, per_channel
from pidnet_deploy.compiler.passes.qdq import quant_params

_TO_NCHW = (0, 3, 1, 2)


def fold_image(graph: Graph) -> Graph:
    """Fold a DQ node, or a cast and any subtracted means, with the transpose after them."""
    transposes = [node for node in graph.nodes if isinstance(node.op, ops.Transpose)]
    for node in transposes:
        if node.op != ops.Transpose(_TO_NCHW) or node is not transposes[0]:
            raise UnsupportedNodeError(node.name, "only the image can be transposed, to NCHW")
    graph = graph.rewrite(lambda node, _: _image(node) if node in transposes else None)
    for node in graph.nodes:
        if any(type(source.op) is ops.Input for source in node.inputs):
            raise UnsupportedNodeError(node.name, "it reads the image before that is transposed")
    if not transposes:
        raise UnsupportedNodeError(graph.output.name, "it does not depend on the image")
    return graph


def _image(transpose: Node) -> Node:
    shape, node, mean = transpose.type.shape, transpose.inputs[0], np.zeros(3, np.float32)
    while node.op == ops.Elementwise("sub") and node.type.shape == node.inputs[0].type.shape:
        mean += per_channel(evaluate(node.inputs[1], node), 3, node)
        node = node.inputs[0]
    if node.inputs and type(node.inputs[0].op) is ops.Input:
        if node.op == ops.ToFloat():
            return make_node(transpose.name, ops.Image(Type(shape), tuple(mean.tolist())))
        if isinstance(node.op, ops.DequantizeLinear) and not mean.any():
            image = make_node(transpose.name, ops.Image(Type(shape, "uint8", quant_params(node))))
            return make_node(transpose.name, ops.ToFloat(), image)
    raise UnsupportedNodeError(
        node.name, "before its transpose, the image can only be cast and have a mean subtracted"
    )
