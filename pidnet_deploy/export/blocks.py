"""Finding the blocks of convs that are quantised, or kept in FP32, together."""

from collections import defaultdict

from onnx import GraphProto, NodeProto

from pidnet_deploy.artifacts.onnx_file import IMAGE
from pidnet_deploy.conversion.graph import UseDef


def input_nodes(use_def: UseDef) -> tuple[NodeProto, NodeProto, list[NodeProto]]:
    """Return an FP32 graph's subtraction of the mean, its transpose, and the convs after that."""
    [cast] = use_def.users[IMAGE]
    [subtract] = use_def.users[cast.output[0]]
    [transpose] = use_def.users[subtract.output[0]]
    return subtract, transpose, use_def.users[transpose.output[0]]


def conv_nodes(graph: GraphProto) -> list[NodeProto]:
    """List the convs that can be quantised: those with constant OIHW weights."""
    weights = {tensor.name for tensor in graph.initializer if len(tensor.dims) == 4}
    return [node for node in graph.node if node.op_type == "Conv" and node.input[1] in weights]


def pooled_convs(graph: GraphProto) -> list[list[str]]:
    """List, for each tensor that feeds a pool, the convs after a pool and before its paths join.

    An average depends on how much image and padding it covers, so the range of what these convs
    read changes severalfold with the image's size.
    """
    use_def, pools = UseDef(graph), ("AveragePool", "GlobalAveragePool")
    groups = []
    for source in dict.fromkeys(node.input[0] for node in graph.node if node.op_type in pools):
        frontier = {node.output[0] for node in use_def.users[source]}  # of a forward walk
        pooled: set[str] = set()  # tensors that come after a pool
        groups.append(list[str]())
        for node in graph.node:
            if node.output[0] not in frontier:
                continue
            frontier.remove(node.output[0])
            if not frontier and pooled.intersection(node.input):  # every path has led here
                break
            frontier.update(user.output[0] for name in node.output for user in use_def.users[name])
            if node.op_type in pools or pooled.intersection(node.input):
                pooled.update(node.output)
                if node.op_type == "Conv":
                    groups[-1].append(node.name)
    return groups


def conv_blocks(graph: GraphProto) -> list[list[str]]:
    """Divide the convs into blocks, in the graph's order.

    - The convs that read the image.
    - Each group of `pooled_convs`.
    - A residual block: the convs whose results go only to one addition.
    - Any other conv, alone.
    """
    use_def = UseDef(graph)

    def single_use_chain(name: str) -> list[str]:
        node = use_def.producer.get(name)
        if node is None or node.op_type not in ("Conv", "Relu") or len(use_def.users[name]) > 1:
            return []
        return [node.name, *single_use_chain(node.input[0])]

    residual = [
        [name for value in node.input for name in single_use_chain(value)]
        for node in graph.node
        if node.op_type == "Add"
    ]
    _, _, image_convs = input_nodes(use_def)
    first = [conv.name for conv in image_convs]
    # A conv that is in several groups stays in the last.
    groups = [*residual, *pooled_convs(graph), first]
    group_of = {name: index for index, group in enumerate(groups) for name in group}
    blocks = defaultdict(list)
    for node in conv_nodes(graph):
        blocks[group_of.get(node.name, node.name)].append(node.name)
    return list(blocks.values())
