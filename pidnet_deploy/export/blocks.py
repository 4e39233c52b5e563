"""The groups of convs that INT8 treats together, found from a graph's structure."""

from collections import defaultdict

from onnx import GraphProto, NodeProto

from pidnet_deploy.artifacts.onnx_file import IMAGE
from pidnet_deploy.conversion.graph import UseDef


def input_path(use_def: UseDef) -> tuple[NodeProto, NodeProto, list[NodeProto]]:
    """Return an FP32 graph's subtraction of the mean, its transpose, and the convs after that."""
    [cast] = use_def.users[IMAGE]
    [subtract] = use_def.users[cast.output[0]]
    [transpose] = use_def.users[subtract.output[0]]
    return subtract, transpose, use_def.users[transpose.output[0]]


def pooled_convs(graph: GraphProto) -> list[list[str]]:
    """List, for each pooled tensor, the convs between its pools and the join of all its paths.

    An average depends on how much image and padding it covers, so the range of what these convs
    read changes severalfold with the image's size.
    """
    use_def, pools = UseDef(graph), ("AveragePool", "GlobalAveragePool")
    groups = []
    for source in dict.fromkeys(node.input[0] for node in graph.node if node.op_type in pools):
        waiting = {node.output[0] for node in use_def.users[source]}  # nodes, by their output
        pooled: set[str] = set()
        groups.append(list[str]())
        for node in graph.node:
            if node.output[0] not in waiting:
                continue
            waiting.remove(node.output[0])
            if not waiting and pooled.intersection(node.input):  # every path has led here
                break
            waiting.update(user.output[0] for name in node.output for user in use_def.users[name])
            if node.op_type in pools or pooled.intersection(node.input):
                pooled.update(node.output)
                if node.op_type == "Conv":
                    groups[-1].append(node.name)
    return groups


def conv_blocks(graph: GraphProto) -> list[list[str]]:
    """Divide the convs into blocks, in the graph's order.

    The convs that read the image are a block, as are each group of `pooled_convs` and the convs
    that lead only to one addition, which make a residual block. Any other conv is a block alone.
    """
    use_def = UseDef(graph)

    def leading_only_to(name: str) -> list[str]:
        node = use_def.producer.get(name)
        if node is None or node.op_type not in ("Conv", "Relu") or len(use_def.users[name]) > 1:
            return []
        return [node.name, *leading_only_to(node.input[0])]

    residual = [
        [name for value in node.input for name in leading_only_to(value)]
        for node in graph.node
        if node.op_type == "Add"
    ]
    first = [conv.name for conv in input_path(use_def)[2]]
    # A conv that is in several groups stays in the last.
    groups = [*residual, *pooled_convs(graph), first]
    group_of = {name: index for index, group in enumerate(groups) for name in group}
    blocks = defaultdict(list)
    for node in graph.node:
        if node.op_type == "Conv":
            blocks[group_of.get(node.name, node.name)].append(node.name)
    return list(blocks.values())
