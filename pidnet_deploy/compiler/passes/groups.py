"""A grouped conv becomes plain convs of slices of its input, and their concatenation.

A depthwise conv stays, as it has a kernel of its own.
"""

from dataclasses import replace

import numpy as np

from pidnet_deploy.compiler import ops
from pidnet_deploy.compiler.ir import Graph, Node, make_node
from pidnet_deploy.compiler.passes.constants import constant, evaluate


def split_grouped_convs(graph: Graph, lanes: int) -> Graph:
    """Groups that are narrower than a vector share one conv, with block-diagonal weights."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not isinstance(node.op, ops.Conv) or (groups := node.op.groups) == 1:
            return None
        if groups == node.type.channels == inputs[0].type.channels:
            return None
        weights, *vectors = (evaluate(parameter, node) for parameter in inputs[1:])
        group_outputs, group_inputs = len(weights) // groups, weights.shape[1]
        together = max(lanes // max(group_inputs, group_outputs), 1)
        convs = []
        for first in range(0, groups, together):
            stop = min(first + together, groups)
            rows = slice(first * group_outputs, stop * group_outputs)
            diagonal = np.eye(stop - first, dtype=bool).repeat(group_outputs, 0)
            diagonal = diagonal.repeat(group_inputs, 1)[..., None, None]
            dense = np.where(diagonal, np.tile(weights[rows], (1, stop - first, 1, 1)), 0)
            channels = ops.Slice(first * group_inputs, stop * group_inputs)
            conv_inputs = [make_node(node.name, channels, inputs[0])]
            conv_inputs += [constant(node.name, dense, weights.dtype)]
            conv_inputs += [constant(node.name, vector[rows]) for vector in vectors]
            convs.append(make_node(node.name, replace(node.op, groups=1), *conv_inputs))
        return make_node(node.name, ops.Concat(), *convs)

    return graph.rewrite(rule)
