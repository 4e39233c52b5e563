"""Finding the logits in a foreign graph, under the argmax, softmax and upsampling that end it."""

from typing import Any, NamedTuple

import onnx

from pidnet_deploy.conversion.graph import attributes

_CHANNEL_AXES = 1, -3
_AFTER_ARGMAX = "Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape"
_SOFTMAXES = "Softmax", "LogSoftmax"
_ALIGNS_CORNERS = {b"half_pixel": False, b"pytorch_half_pixel": False, b"align_corners": True}


class Ending(NamedTuple):
    """Tensors near the end of a graph, by name."""

    scores: str  # before any argmax, softmax and sigmoid
    before_resize: str  # the input of a last bilinear resize, or else `scores` again
    align_corners: bool  # in that resize
    resizes_probabilities: bool  # whether a sigmoid or a softmax comes before the resize
    gives_ids: bool  # whether the output comes from an argmax
    gives_probabilities: bool  # or from a sigmoid


def find_ending(graph: onnx.GraphProto, output: str) -> Ending:
    """Walk back from an output."""
    producers = {name: node for node in graph.node for name in node.output}

    def source(name: str, *kinds: str, **allowed: tuple[Any, ...]) -> str | None:
        """Return the first input of the node that computes a tensor, if it is such a node."""
        node = producers.get(name)
        if node is None or node.op_type not in kinds:
            return None
        found = attributes(node)
        return node.input[0] if all(found.get(k) in v for k, v in allowed.items()) else None

    def under(name: str, *kinds: str) -> str:
        while earlier := source(name, *kinds):
            name = earlier
        return name

    def under_softmax(name: str) -> str | None:
        if inner := source(name, "Transpose"):  # as PyTorch writes it before opset 13
            inner = source(inner, *_SOFTMAXES, axis=(3, -1))
            return inner and source(inner, "Transpose")
        return source(name, *_SOFTMAXES, axis=_CHANNEL_AXES)

    ranked = source(under(output, *_AFTER_ARGMAX), "ArgMax", axis=_CHANNEL_AXES)
    last = under(ranked or output, "Identity")
    sigmoid = source(last, "Sigmoid")
    scores = under(sigmoid or under_softmax(last) or last, "Identity")
    before, aligned = scores, False
    if small := source(scores, "Resize", mode=(b"linear",), antialias=(None, 0)):
        rule = attributes(producers[scores]).get("coordinate_transformation_mode", b"half_pixel")
        if rule in _ALIGNS_CORNERS:
            before, aligned = small, _ALIGNS_CORNERS[rule]
    inner = under(scores, "Identity", "Resize", "Upsample")
    early = bool(source(inner, "Sigmoid", "Softmax"))
    return Ending(scores, before, aligned, early, bool(ranked), bool(sigmoid) or early)
