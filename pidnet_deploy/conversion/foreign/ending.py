"""Finding the logits in a foreign graph, under the argmax, softmax and upsampling that end it."""

from functools import cache
from typing import Any, Literal, NamedTuple

import onnx

from pidnet_deploy.conversion.graph import attributes

Meaning = Literal["logits", "probabilities", "ids", "unknown"]

_CHANNEL_AXES = 1, -3
_SQUEEZES = "Identity", "Squeeze", "Gather", "If"  # PyTorch writes some squeezes as an If
_AFTER_ARGMAX = "Identity", "Cast", "Squeeze", "If", "Unsqueeze", "Reshape"
_SOFTMAXES = "Softmax", "LogSoftmax"
_ALIGNS_CORNERS = {b"half_pixel": False, b"pytorch_half_pixel": False, b"align_corners": True}
_MEANINGS: dict[str, Meaning] = {
    **dict.fromkeys("Conv ConvTranspose MatMul Gemm Einsum Tanh".split(), "logits"),
    **dict.fromkeys("Sigmoid HardSigmoid Softmax Greater GreaterOrEqual".split(), "probabilities"),
    **dict.fromkeys(("ArgMax", "ArgMin"), "ids"),
}
_KEEP_MEANING = """Identity If Cast Resize Upsample Slice Split Pad Reshape Squeeze Unsqueeze
Transpose Expand DepthToSpace AveragePool MaxPool ReduceMean""".split()
_ARITHMETIC = "Add Sub Mul Div Sum Neg BatchNormalization".split()


class Ending(NamedTuple):
    """Tensors near the end of a graph, by name."""

    scores: str  # before any argmax, softmax and sigmoid
    meaning: Meaning  # of the scores
    before_resize: str  # the input of a last bilinear resize, or else `scores` again
    align_corners: bool  # in that resize
    gives_ids: bool  # whether the output comes from an argmax
    threshold: float  # above which an output with one channel is the foreground


def find_ending(graph: onnx.GraphProto) -> Ending:
    """Walk back from a graph's only output."""
    walk, [output] = _Walk(graph), graph.output
    ranked = walk.source(walk.under(output.name, *_AFTER_ARGMAX), "ArgMax", axis=_CHANNEL_AXES)
    squeezed = not ranked and len(output.type.tensor_type.shape.dim) < 4
    skipped = _SQUEEZES if squeezed else ("Identity",)
    last = walk.under(ranked or output.name, *skipped)
    sigmoid = walk.source(last, "Sigmoid")
    activated = sigmoid or walk.under_softmax(last)
    scores = walk.under(activated or last, *skipped)
    meaning = walk.meaning(scores)
    if activated and meaning != "ids":
        meaning = "logits"
    before, aligned = scores, False
    if small := walk.source(scores, "Resize", mode=(b"linear",), antialias=(None, 0)):
        found = attributes(walk.producers[scores])
        if (rule := found.get("coordinate_transformation_mode", b"half_pixel")) in _ALIGNS_CORNERS:
            before, aligned = small, _ALIGNS_CORNERS[rule]
    threshold = 0.5 if sigmoid or meaning == "probabilities" else 0
    return Ending(scores, meaning, before, aligned, bool(ranked), threshold)


class _Walk:
    """Steps from a tensor to those that it is computed from."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.producers = {name: node for node in graph.node for name in node.output}
        self._from_image = {value.name for value in graph.input}
        for node in graph.node:
            if node.op_type != "Shape" and self._from_image.intersection(_inputs(node)):
                self._from_image.update(node.output)
        self.meaning = cache(self._meaning)

    def source(self, name: str, *kinds: str, **allowed: tuple[Any, ...]) -> str | None:
        """Return the first input of the node that computes a tensor, if it is such a node."""
        node = self.producers.get(name)
        if node is None or node.op_type not in kinds:
            return None
        found = attributes(node)
        fits = all(found.get(key) in values for key, values in allowed.items())
        return next(iter(_inputs(node)), None) if fits else None

    def under(self, name: str, *kinds: str) -> str:
        """Go back through any number of such nodes."""
        while earlier := self.source(name, *kinds):
            name = earlier
        return name

    def under_softmax(self, name: str) -> str | None:
        """Return the input of a softmax over the channels."""
        if inner := self.source(name, "Transpose"):  # as PyTorch writes it before opset 13
            inner = self.source(inner, *_SOFTMAXES, axis=(3, -1))
            return inner and self.source(inner, "Transpose")
        return self.source(name, *_SOFTMAXES, axis=_CHANNEL_AXES)

    def _meaning(self, name: str) -> Meaning:
        """Say what a tensor holds, from the last nodes that change its values."""
        if (node := self.producers.get(name)) is None:
            return "unknown"
        if (kind := node.op_type) in _MEANINGS:
            return _MEANINGS[kind]
        found = {self.meaning(x) for x in _inputs(node) if x in self._from_image}
        if "ids" in found:
            return "ids"
        if len(found) == 1 and kind in (*_KEEP_MEANING, "Gather", "Concat"):
            return found.pop()
        if kind == "Clip" and found == {"probabilities"}:
            return "probabilities"
        return "logits" if kind in _ARITHMETIC and "logits" in found else "unknown"


def _inputs(node: onnx.NodeProto) -> list[str]:
    """List a node's inputs. For an If that only squeezes a tensor, that is the tensor."""
    if node.op_type != "If":
        return [*node.input]
    inner = [n for branch in node.attribute for n in branch.g.node if n.op_type != "Constant"]
    squeezes = len(inner) == 2 and {n.op_type for n in inner} <= {"Squeeze", "Identity"}
    return [inner[0].input[0]] if squeezes else []
