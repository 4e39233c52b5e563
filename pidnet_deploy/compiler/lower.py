"""Lowering: each map that fusion stores becomes a buffer, and the steps that fill it."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.compiler import ops
from pidnet_deploy.compiler.folding import Folder
from pidnet_deploy.compiler.from_onnx import from_onnx
from pidnet_deploy.compiler.ir import Graph, Node, Op, QuantParams, UnsupportedNodeError, make_node
from pidnet_deploy.compiler.passes import run_passes
from pidnet_deploy.compiler.passes.constants import evaluate
from pidnet_deploy.compiler.passes.fusion import choose_stored
from pidnet_deploy.compiler.steps import Buffer, ConvSpec, Program, Step, View
from pidnet_deploy.compiler.terms import Access, Output, Term

_PROBE_SIZE = (10_007, 10_009)  # for dynamic graphs: different strides give it different sizes


def compile_program(onnx_graph: onnx.GraphProto, card: Card, lanes: int) -> Program:
    """Return the steps of a graph that ends at the logits, for kernels with vectors of `lanes`."""
    graph = from_onnx(onnx_graph)
    output, size = graph.output, card.size or _PROBE_SIZE
    expected = card.batch or 1, len(card.classes), *card.logits_size(size)
    found = output.type.resolve((1, *size))  # the 1 fills in only a dynamic batch size
    if found != expected or output.type.dtype != "float32":
        raise UnsupportedNodeError(output.name, f"{output.type} is not the card's shape of logits")
    return lower(run_passes(graph, lanes), len(card.classes))


def lower(graph: Graph, classes: int) -> Program:
    """Return the steps of a graph that has been through the passes."""
    graph = Graph.of(*graph.nodes, make_node(graph.output.name, ops.ToFloat(), graph.output))
    stored, steps = choose_stored(graph), []
    views: dict[Node, View] = {}
    for node in filter(stored.__contains__, graph.nodes):
        if isinstance(node.op, ops.Slice):
            buffer, start, _ = views[node.inputs[0]]
            views[node] = View(buffer, start + node.op.start, node.type.channels)
            continue
        buffer = Buffer(node.name, node.type)
        if isinstance(node.op, ops.Image):
            image, mean = buffer, np.array(node.op.mean, np.float32)  # a graph has exactly one
        else:
            steps += [StepBuilder(views).build(parts) for parts in _kernels(node, buffer, views)]
        views[node] = View(buffer, 0, node.type.channels)
    return Program(image, mean, steps, classes)


def _kernels(node: Node, buffer: Buffer, views: dict[Node, View]) -> list[dict[View, Node]]:
    """Divide a concatenation's parts among kernels. Any other node has one."""

    def has_conv(x: Node) -> bool:
        return x not in views and (isinstance(x.op, ops.Conv) or any(map(has_conv, x.inputs)))

    kernels: dict[object, dict[View, Node]] = defaultdict(dict)
    start = 0
    for part in node.inputs if node.op == ops.Concat() else [node]:
        view = View(buffer, start, part.type.channels)
        # Equally wide parts with no conv share a kernel, which computes common terms once.
        key = view if has_conv(part) else view.channels
        kernels[key][view] = part
        start += view.channels
    return [*kernels.values()]


class StepBuilder:
    """Builds one step: numbers its operands, and turns its nodes into terms."""

    def __init__(self, views: dict[Node, View]) -> None:
        self._views = views  # of the nodes that earlier steps have stored
        self._operands: list[View | NDArray[Any]] = []
        self._terms: dict[Node, Term] = {}
        self._folded: dict[bytes, Term] = {}
        self._conv: ConvSpec | None = None
        self._unrounded: set[Node] = set()

    def build(self, parts: dict[View, Node]) -> Step:
        """Return the step that stores each node in its view."""
        targets = [self._access(view) for view in parts]
        terms = [self._encoded(node, view.buffer.type.quant) for view, node in parts.items()]
        if any(isinstance(x, View) and x.buffer.type.quant for x in self._operands):
            terms = [*map(Folder(self._values, self._folded_constant).fold, terms)]
        return Step(tuple(self._operands), tuple(map(Output, targets, terms)), self._conv)

    def _term(self, node: Node) -> Term:
        if node not in self._terms:
            self._terms[node] = self._translate(node)
        return self._terms[node]

    def _translate(self, node: Node) -> Term:
        if node in self._views:
            return self._read(Term("load"), node)
        match node.op:
            case ops.Constant(values):
                return self._constant(values)
            case ops.Conv():
                return self._conv_sums(node, node.op)
            case ops.Resize(_, mode):
                leaf = Term("resize", size=node.type.channels, mode=mode)
                return self._read(leaf, node.inputs[0])
            case ops.DepthToSpace(block):
                leaf = Term("depth_to_space", size=node.type.channels, stride=block)
                return self._read(leaf, node.inputs[0])
            case ops.RowMean():
                return self._read(Term("row_mean"), node.inputs[0])
            case ops.Pool(window, stride, maximum):
                leaf = Term("max_pool" if maximum else "pool", size=window, stride=stride)
                return self._read(leaf, node.inputs[0])
        args = tuple(map(self._term, node.inputs))
        match node.op:
            case ops.Elementwise("add" | "sub" | "mul" | "relu" | "sigmoid" as kind):
                return Term(kind, args)
            case ops.Elementwise(activation, parameters):
                return self._activation(activation, args[0], parameters)
            case ops.ChannelSum():
                return Term("channel_sum", args, size=node.inputs[0].type.channels)
            case ops.Quantize(params):
                return self._quantised(args[0], params, rounded=node not in self._unrounded)
            case ops.ToFloat():
                return args[0]
        raise AssertionError(f"the passes left {node}")

    def _activation(self, kind: str, x: Term, parameters: tuple[float, ...]) -> Term:
        """Write an activation with the few operators that the backends implement."""
        if kind == "clip":
            return Term("clamp", (x, *map(self._constant, parameters)))
        if kind == "silu":
            return Term("mul", (x, Term("sigmoid", (x,))))
        scaled = Term("mul", (x, self._constant(parameters[0])))
        if kind == "leaky_relu":
            rest = Term("mul", (Term("relu", (x,)), self._constant(1 - parameters[0])))
            return Term("add", (scaled, rest))
        ramp = Term("add", (scaled, self._constant(parameters[1])))
        gate = self._activation("clip", ramp, (0, 1))
        return Term("mul", (x, gate)) if kind == "hard_swish" else gate

    def _quantised(self, term: Term, params: QuantParams, *, rounded: bool) -> Term:
        """Return the value that a byte would hold, for one that is never stored."""
        bounds = (self._constant(params.scale * (byte - params.zero_point)) for byte in (0, 255))
        term = Term("clamp", (term, *bounds))
        if rounded:
            term = Term("round", (Term("mul", (term, self._constant(1 / params.scale))),))
            term = Term("mul", (term, self._constant(params.scale)))
        return term

    def _conv_sums(self, node: Node, op: ops.Conv) -> Term:
        x, *parameters = node.inputs
        weights, bias, *scales = (evaluate(parameter, node) for parameter in parameters)
        source = self._access(self._views[x])
        geometry = weights.shape[2], op.stride, op.dilation
        depthwise = op.groups > 1  # the passes have split any other groups
        self._conv = ConvSpec(source, self._slot(weights), x.type.channels, *geometry, depthwise)
        sums = Term("conv")
        if quant := x.type.quant:  # the kernel uses raw bytes; the bias takes off their zero point
            scale = scales[0] * quant.scale
            bias = bias - scale * quant.zero_point * weights.sum((1, 2, 3), np.int64)
            sums = Term("mul", (sums, self._constant(scale)))
        return Term("add", (sums, self._constant(bias)))

    def _read(self, leaf: Term, node: Node) -> Term:
        """Return the term that reads a stored node through `leaf`, and dequantises it."""
        term = leaf._replace(source=self._access(self._views[node]))
        if quant := node.type.quant:
            if quant.zero_point:
                term = Term("sub", (term, self._constant(quant.zero_point)))
            term = Term("mul", (term, self._constant(quant.scale)))
        return term

    def _encoded(self, node: Node, quant: QuantParams | None) -> Term:
        """Return the term to store. Storing a byte rounds and clamps it, as `Quantize` would."""
        if quant is None:
            return self._term(node)
        redundant: list[Op] = [ops.Quantize(quant)]
        if quant.zero_point == 0:  # clamping is then a ReLU too
            redundant.append(ops.Elementwise("relu"))
        while node not in self._views and node.op in redundant:
            node = node.inputs[0]
        if node.op == ops.Elementwise("add"):
            # The sum is rounded at once, so rounding an addend as finely would move it by one step
            # at most. Like TensorRT, a residual block's kernel leaves that out.
            addends = [(x, x.type.quant) for x in node.inputs]
            self._unrounded = {x for x, own in addends if own and own.scale <= 2 * quant.scale}
        term = Term("mul", (self._term(node), self._constant(1 / quant.scale)))
        return Term("add", (term, self._constant(quant.zero_point))) if quant.zero_point else term

    def _constant(self, values: ArrayLike) -> Term:
        flat = np.asarray(values, np.float32).ravel()
        return Term("scalar" if len(flat) == 1 else "per_channel", source=Access(self._slot(flat)))

    def _values(self, constant: Term) -> NDArray[np.float64]:
        return np.asarray(self._operands[constant.source.slot], np.float64)

    def _folded_constant(self, values: NDArray[np.float64]) -> Term:
        """Give equal values one term, so that what two outputs share is still computed once."""
        if (key := values.tobytes()) not in self._folded:
            self._folded[key] = self._constant(values)
        return self._folded[key]

    def _access(self, view: View) -> Access:
        return Access(self._slot(view), view.buffer.type.channels, view.buffer.itemsize)

    def _slot(self, operand: View | NDArray[Any]) -> int:
        self._operands.append(operand)
        return len(self._operands) - 1
