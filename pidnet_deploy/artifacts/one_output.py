"""The migration of ONNX files whose head has one output, which releases before 0.3 wrote."""

import numpy as np
import onnx
from onnx import numpy_helper


def add_background_logit(graph: onnx.GraphProto) -> None:
    """Give the last conv a first output that is always 0, as loading a checkpoint does."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    producers = {name: node for node in graph.node for name in node.output}
    widened: set[str] = set()

    def widen(name: str, *, zero: bool) -> None:
        if name in producers:  # a Q or DQ node: its values, and then its scales and zero points
            for index, source in enumerate(producers[name].input):
                widen(source, zero=zero and index == 0)
        elif name not in widened and constants[name].dims:
            widened.add(name)
            row = numpy_helper.to_array(constants[name])
            rows = np.concatenate([np.zeros_like(row) if zero else row, row])
            constants[name].CopyFrom(numpy_helper.from_array(rows, name))

    node = producers[graph.output[-1].name]
    while node.op_type != "Conv":
        node = producers[node.input[0]]
    for name in node.input[1:]:
        widen(name, zero=True)
