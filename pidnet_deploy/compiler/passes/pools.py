"""The mean of a large map is taken row by row first, so that many threads can share it."""

from pidnet_deploy.artifacts.card import DEFAULT_SIZE
from pidnet_deploy.compiler import ops
from pidnet_deploy.compiler.ir import Graph, Node, make_node

_MOST_PIXELS_AT_ONCE = 512


def split_global_pools(graph: Graph) -> Graph:
    """Put a `RowMean` before each such pool."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.op != ops.Pool(0):
            return None
        *_, height, width = inputs[0].type.resolve((1, *DEFAULT_SIZE))
        if height * width <= _MOST_PIXELS_AT_ONCE:
            return None
        return make_node(node.name, node.op, make_node(node.name, ops.RowMean(), *inputs))

    return graph.rewrite(rule)
