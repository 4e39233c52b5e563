"""Operator fusion: choosing the few maps that are stored in memory.

Every other value is computed in registers, by each kernel that needs it. So a kernel is one conv
or pool with all the arithmetic after it, or arithmetic alone. Resizing is a way of reading a map.
"""

from pidnet_deploy.compiler import ops
from pidnet_deploy.compiler.ir import Graph, Node, UnsupportedNodeError

_MOST_FUSED = 64  # operations in one expression, which bounds a kernel's code and repeated work


def choose_stored(graph: Graph) -> set[Node]:
    """Return the nodes whose values are in memory. A slice is a view of its input's."""
    stored, uses = {graph.output}, graph.use_counts()
    for node in graph.nodes:
        if isinstance(node.op, ops.Conv | ops.AveragePool | ops.Resize | ops.Slice):
            stored.add(node.inputs[0])
        if isinstance(node.op, ops.Image | ops.Slice | ops.Concat):
            stored.add(node)

    costly: set[Node] = set()  # expressions that hold a conv or a pool
    lengths: dict[Node, int] = {}
    for node in graph.nodes:
        fused = [x for x in node.inputs if x in costly and x not in stored]
        if node.op == ops.ChannelSum():  # a conv's kernel has only some of a pixel's channels
            stored.update(fused)
        elif node.op != ops.Concat():  # each of whose parts can have a kernel of its own
            stored.update(fused[1:])
        if isinstance(node.op, ops.Conv | ops.AveragePool) or not stored.issuperset(fused):
            costly.add(node)
        lengths[node] = 1 + sum(1 if x in stored else lengths[x] for x in node.inputs)
        if (node in costly and uses[node] > 1) or lengths[node] > _MOST_FUSED:
            if node.type.channels > 1:
                stored.add(node)
            elif lengths[node] > 4 * _MOST_FUSED:
                raise UnsupportedNodeError(node.name, "the arithmetic on one sum is too long")
    return stored
