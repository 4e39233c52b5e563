"""Separating the convs that `fusion.SiblingConvs` merged, for TensorRT.

TensorRT 10.3 and 10.7 are reported to find no kernel for a conv, a ReLU and a Split in a row.
"""

import copy
from itertools import accumulate, pairwise

from onnx import GraphProto, NodeProto

from pidnet_deploy.artifacts.onnx_file import prune
from pidnet_deploy.conversion.builder import Builder
from pidnet_deploy.conversion.graph import UseDef, sort


def separate_convs(graph: GraphProto) -> None:
    """Give each output of a Split its own conv, in a float graph or in TensorRT's INT8 form."""
    use_def, builder = UseDef(graph), Builder(graph)

    def add_copy(node: NodeProto, inputs: list[str], index: int) -> str:
        name = builder.op(node.op_type, f"{node.name}.part{index}", *inputs)
        graph.node[-1].attribute.extend(copy.deepcopy(node.attribute[:]))
        return name

    def weight_rows(name: str, rows: slice, index: int) -> str:
        """Take some output channels of a constant, or of the Q and DQ nodes that round one."""
        if name in use_def.constants:
            values = use_def.constant(name)
            return builder.constant(f"{name}.part{index}", values[rows], values.dtype)
        node = use_def.producer[name]
        return add_copy(node, [weight_rows(x, rows, index) for x in node.input], index)

    for split in [node for node in graph.node if node.op_type == "Split"]:
        last = use_def.producer[split.input[0]]
        conv = use_def.producer[last.input[0]] if last.op_type == "Relu" else last
        if conv.op_type != "Conv" or any(a.name == "group" and a.i > 1 for a in conv.attribute):
            continue
        bounds = accumulate(use_def.constant(split.input[1]).tolist(), initial=0)
        for index, (start, stop) in enumerate(pairwise(bounds)):
            weights = [weight_rows(name, slice(start, stop), index) for name in conv.input[1:]]
            part = add_copy(conv, [conv.input[0], *weights], index)
            if last is not conv:
                add_copy(last, [part], index)
            graph.node[-1].output[0] = split.output[index]
        del split.output[:]
    sort(graph)
    prune(graph)
