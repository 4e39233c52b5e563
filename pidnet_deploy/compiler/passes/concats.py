"""Concatenations move past the arithmetic after them, which can then fuse with each part."""

from pidnet_deploy.compiler import ops
from pidnet_deploy.compiler.ir import Graph, Node, make_node
from pidnet_deploy.compiler.passes.constants import constant
from pidnet_deploy.compiler.passes.qdq import quantize


def sink_concats(graph: Graph) -> Graph:
    """Turn f(concat(a, b)) into concat(f(a), f(b)), and flatten nested concatenations."""
    return graph.rewrite(_rule)


def _rule(node: Node, inputs: tuple[Node, ...]) -> Node | None:
    if isinstance(node.op, ops.Concat):
        parts = [part for x in inputs for part in (x.inputs if x.op == node.op else [x])]
        return parts[0] if len(parts) == 1 else make_node(node.name, node.op, *parts)
    maps = [x for x in inputs if not isinstance(x.op, ops.Constant)]
    pointwise = isinstance(node.op, ops.Elementwise | ops.Quantize | ops.ToFloat)
    if not (pointwise and len(maps) == 1 and maps[0].op == ops.Concat()):
        return None
    parts, start = [], 0
    for part in maps[0].inputs:
        channels = slice(start, start := start + part.type.channels)
        if isinstance(node.op, ops.Quantize):
            parts.append(quantize(node.name, part, node.op.params))
        else:
            operands = (part if x is maps[0] else _constant_for(x, channels) for x in inputs)
            parts.append(make_node(node.name, node.op, *operands))
    return make_node(maps[0].name, ops.Concat(), *parts)


def _constant_for(node: Node, channels: slice) -> Node:
    assert isinstance(node.op, ops.Constant)
    return node if node.op.values.size == 1 else constant(node.name, node.op.values[channels])
