"""An activation that is written as several nodes becomes one, which can then fuse with a conv."""

from pidnet_deploy.compiler import ops
from pidnet_deploy.compiler.ir import Graph, Node, make_node


def join_activations(graph: Graph) -> Graph:
    """Find x * sigmoid(x) and x * hard_sigmoid(x)."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.op != ops.Elementwise("mul"):
            return None
        for x, gate in (inputs, inputs[::-1]):
            match gate.op:
                case ops.Elementwise("sigmoid") if gate.inputs == (x,):
                    return make_node(node.name, ops.Elementwise("silu"), x)
                case ops.Elementwise("hard_sigmoid", parameters) if gate.inputs == (x,):
                    return make_node(node.name, ops.Elementwise("hard_swish", parameters), x)
        return None

    return graph.rewrite(rule)
