"""Operator fusion: choosing the few feature maps that are stored in memory.

Every other value is inlined: computed in registers, by each kernel that needs it. So a kernel is
one conv or pool with all the arithmetic after it, or arithmetic alone. A resize needs no kernel of
its own, because it is a load that interpolates.
"""

from pidnet_deploy.compiler import ops
from pidnet_deploy.compiler.ir import Graph, Node, UnsupportedNodeError
from pidnet_deploy.compiler.passes.padding import is_channel_sum

_MAX_INLINED = 64  # operations in one expression, which bounds a kernel's code and repeated work
_MAX_INLINED_IN_SUMS = 256  # channel sums cannot be stored, so a longer expression is refused


def choose_stored(graph: Graph) -> set[Node]:
    """Return the nodes whose values are in memory. A slice is a view of its input's buffer."""
    stored, uses = {graph.output}, graph.use_counts()
    for node in graph.nodes:
        if isinstance(node.op, ops.SPATIAL | ops.Slice):
            stored.add(node.inputs[0])
        if isinstance(node.op, ops.Image | ops.Slice | ops.Concat):
            stored.add(node)

    costly: set[Node] = set()  # nodes with a conv or a pool in their expression
    lengths: dict[Node, int] = {}
    for node in graph.nodes:
        inlined_costly = [x for x in node.inputs if x in costly and x not in stored]
        # A kernel has one conv or pool at most. A concatenation can have a kernel for each part,
        # and a channel sum needs all of a pixel's channels, which a conv's kernel does not hold.
        if node.op != ops.Concat():
            stored.update(inlined_costly[0 if node.op == ops.ChannelSum() else 1 :])
        if node.op in (ops.Elementwise("mul"), ops.Elementwise("sigmoid")):
            # Its result would be stored as floats, which take four times as much as these bytes.
            stored.update(x for x in inlined_costly if x.type.quant)
        still_inlined = any(x not in stored for x in inlined_costly)
        if still_inlined or isinstance(node.op, ops.Conv | ops.Pool | ops.RowMean):
            costly.add(node)
        lengths[node] = 1 + sum(1 if x in stored else lengths[x] for x in node.inputs)
        if (node in costly and uses[node] > 1) or lengths[node] > _MAX_INLINED:
            if not is_channel_sum(node):
                stored.add(node)
            elif lengths[node] > _MAX_INLINED_IN_SUMS:
                raise UnsupportedNodeError(node.name, "its arithmetic on channel sums is too long")
    return stored
