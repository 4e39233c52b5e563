"""Broadcasting over height and width is made explicit, which leaves only that over channels."""

from pidnet_deploy.compiler import ops
from pidnet_deploy.compiler.ir import Graph, Node, UnsupportedNodeError, make_node
from pidnet_deploy.compiler.passes.constants import constant, per_channel


def expand_broadcasts(graph: Graph) -> Graph:
    """Shape constants (channels, 1, 1), and resize a map of one pixel to its partner's size."""

    def operand(x: Node, user: Node) -> Node:
        if isinstance(x.op, ops.Constant):
            return constant(x.name, per_channel(x.op.values, 1, user)[:, None, None])
        size = user.type.shape[2:]
        return x if x.type.shape[2:] == size else make_node(user.name, ops.Resize(size), x)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not isinstance(node.op, ops.Elementwise):
            return None
        maps = [x.type.shape for x in inputs if not isinstance(x.op, ops.Constant)]
        if len(node.type.shape) != 4 or node.type.shape[0] != maps[0][0]:
            raise UnsupportedNodeError(node.name, "broadcasting over the batch is not supported")
        return make_node(node.name, node.op, *(operand(x, node) for x in inputs))

    return graph.rewrite(rule)
