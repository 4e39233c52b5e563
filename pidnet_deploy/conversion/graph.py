"""Tools for editing an ONNX graph."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from graphlib import TopologicalSorter
from typing import Any

import onnx
from numpy.typing import NDArray

from pidnet_deploy.conversion.builder import Builder


def relabel_opset(model: onnx.ModelProto, version: int) -> None:
    """Switch between opset 18 and opset 19, which releases up to 0.2.0 wrote.

    Opset 19 only added types and attributes to our operators. A graph that uses one keeps it.
    """
    for entry in model.opset_import:
        if not entry.domain and {entry.version, version} == {18, 19}:
            before, entry.version = entry.version, version
            try:
                onnx.checker.check_model(model, full_check=True)
            except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
                entry.version = before


def sort(graph: onnx.GraphProto) -> None:
    """Sort the nodes topologically."""
    producer = {name: index for index, node in enumerate(graph.node) for name in node.output}
    reads = {
        n: [producer[x] for x in node.input if x in producer] for n, node in enumerate(graph.node)
    }
    nodes = [copy.deepcopy(graph.node[n]) for n in TopologicalSorter(reads).static_order()]
    del graph.node[:]
    graph.node.extend(nodes)


@contextmanager
def prepend(graph: onnx.GraphProto) -> Iterator[Builder]:
    """Yield a builder whose nodes go before the graph's own. They may define its input."""
    count = len(graph.node)
    yield Builder(graph)
    nodes = copy.deepcopy([*graph.node[count:], *graph.node[:count]])
    del graph.node[:]
    graph.node.extend(nodes)


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return a node's attributes by name."""
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def fixed_shapes(model: onnx.ModelProto) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor that has a fixed one."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = *graph.input, *graph.value_info, *graph.output
    shapes = {v.name: tuple(d.dim_value for d in v.type.tensor_type.shape.dim) for v in values}
    shapes |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    return {name: shape for name, shape in shapes.items() if shape and all(shape)}


class UseDef:
    """Each value's producer and users, as they were when this was made. Shape is not a user."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.producer = {name: node for node in graph.node for name in node.output}
        self.users: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input if node.op_type != "Shape" else ():
                self.users[name].append(node)

    def constant(self, name: str) -> NDArray[Any]:
        """Return an initializer's values."""
        return onnx.numpy_helper.to_array(self.constants[name])

    def set_constant(self, name: str, values: NDArray[Any]) -> None:
        """Replace the values of an FP32 initializer."""
        self.constants[name].CopyFrom(onnx.numpy_helper.from_array(values.astype("float32"), name))


def rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    """Rename a tensor that a node computes."""
    for node in graph.node:
        for names in (node.input, node.output):
            if old in names:
                names[:] = [new if name == old else name for name in names]
