"""The typed graph that the passes rewrite. `print(graph)` lists its nodes with their types."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pidnet_deploy.artifacts.card import Shape
from pidnet_deploy.core.errors import UnsupportedError


class InvalidGraphError(Exception):
    """A node's inputs do not suit its operator."""


class UnsupportedNodeError(UnsupportedError):
    """The compiler has no exact translation for one node of the ONNX graph."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"cannot compile the node {name!r}: {reason}")


@dataclass(frozen=True)
class DynamicDim:
    """The input's batch size, height or width (axis 0, 1 or 2) over `stride`, rounded up."""

    axis: int
    stride: int = 1

    def __str__(self) -> str:
        return "NHW"[self.axis] + (f"/{self.stride}" if self.stride > 1 else "")


Dim = int | DynamicDim


class QuantParams(NamedTuple):
    """A byte stands for the value `scale * (byte - zero_point)`."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class Type:
    """A tensor's shape and element type. Feature maps are NCHW here, however they are stored."""

    shape: tuple[Dim, ...]
    dtype: str = "float32"  # NumPy's name
    quant: QuantParams | None = None  # for uint8 that stands for real values

    @property
    def channels(self) -> int:
        """Return a feature map's channel count, and refuse anything but a feature map."""
        is_real = self.dtype == "float32" or self.quant
        if not (is_real and len(self.shape) == 4 and isinstance(self.shape[1], int)):
            raise InvalidGraphError(f"{self} is not an NCHW map of real values")
        return self.shape[1]

    def resolve(self, images: Shape) -> tuple[int, ...]:
        """Return the shape for one batch size, height and width of the input."""
        return tuple(
            dim if isinstance(dim, int) else -(-images[dim.axis] // dim.stride)
            for dim in self.shape
        )

    def __str__(self) -> str:
        quant = (
            f"(scale {self.quant.scale:.4g}, zero {self.quant.zero_point})" if self.quant else ""
        )
        return f"{self.dtype}{quant}[{', '.join(map(str, self.shape))}]"


class Op:  # not an ABC, whose `isinstance` is slow
    """An operator with its attributes."""

    def infer(self, *inputs: Type) -> Type:
        """Return the result's type, or raise InvalidGraphError."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operator applied to other nodes. It stands for its one result."""

    name: str  # of the ONNX node that it came from, which several nodes may share
    op: Op
    inputs: tuple[Node, ...]
    type: Type

    def __repr__(self) -> str:
        return f"<Node {self.name}: {self.op} -> {self.type}>"


def make_node(name: str, op: Op, *inputs: Node) -> Node:
    """Return a node with its type inferred."""
    return Node(name, op, inputs, op.infer(*(node.type for node in inputs)))


# Given a node and its inputs as already rewritten, returns its replacement, or None to keep it.
Rule = Callable[[Node, tuple[Node, ...]], Node | None]


@dataclass(frozen=True)
class Graph:
    """Nodes, each after its inputs. The last one is the output."""

    nodes: tuple[Node, ...]

    @classmethod
    def of(cls, *nodes: Node) -> Graph:
        """Return the graph of all that the last node needs, in the order of `nodes`."""
        ordered: dict[Node, None] = {}

        def add(node: Node) -> None:
            if node not in ordered:
                for source in node.inputs:
                    add(source)
                ordered[node] = None

        for node in nodes:
            add(node)
        needed = {nodes[-1]}
        for node in reversed(ordered):
            if node in needed:
                needed.update(node.inputs)
        return cls(tuple(node for node in ordered if node in needed))

    @property
    def output(self) -> Node:
        """Return the node whose value is the graph's."""
        return self.nodes[-1]

    def use_counts(self) -> Counter[Node]:
        """Count the times that each node is an input."""
        return Counter(source for node in self.nodes for source in node.inputs)

    def rewrite(self, rule: Rule) -> Graph:
        """Return the graph with `rule` applied to each node in turn, and unused nodes removed."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            inputs = tuple(new[source] for source in node.inputs)
            new[node] = rule(node, inputs) or (
                node if inputs == node.inputs else make_node(node.name, node.op, *inputs)
            )
        return Graph.of(*new.values())

    def verify(self) -> None:
        """Raise InvalidGraphError unless every node follows its inputs and has the right type."""
        earlier: set[Node] = set()
        for node in self.nodes:
            if node in earlier or not earlier.issuperset(node.inputs):
                raise InvalidGraphError(f"{node} is repeated, or comes before one of its inputs")
            if (inferred := make_node(node.name, node.op, *node.inputs).type) != node.type:
                raise InvalidGraphError(f"{node} should be {inferred}")
            earlier.add(node)

    def __str__(self) -> str:
        ids = {node: f"%{index}" for index, node in enumerate(self.nodes)}
        return "\n".join(
            " ".join([ids[node], "=", str(node.op), *(ids[source] for source in node.inputs)])
            + f" : {node.type}  # {node.name}"
            for node in self.nodes
        )
