"""What the compiler cannot translate exactly, it refuses by the node's name."""

import numpy as np
import pytest
from msgspec.structs import replace
from onnx import TensorProto

from pidnet_deploy.compiler.ir import UnsupportedNodeError
from pidnet_deploy.compiler.lower import compile_program
from tests.compiler.graphs import GraphWriter

SIZE = (24, 32)


def mismatched_pair(w, x):
    integers = w.node("QuantizeLinear", x, np.float32(0.1), np.uint8(0))
    return w.map("DequantizeLinear", x._replace(name=integers), np.float32(0.2), np.uint8(0))


CASES = {
    "the operator Tanh": lambda w, x: w.map("Tanh", x),
    "a 9x9 conv": lambda w, x: w.conv(x, 8, 9),
    "a stride of 3": lambda w, x: w.conv(x, 8, stride=3),
    "Conv with dilations": lambda w, x: w.conv(x, 8, dilations=[1, 2]),
    "Conv with pads": lambda w, x: w.conv(x, 8, pads=[0, 0, 2, 2]),
    "Conv with strides": lambda w, x: w.conv(x, 8, strides=[1, 2]),
    "Conv with auto_pad SAME_LOWER": lambda w, x: w.conv(x, 8, 1, auto_pad="SAME_LOWER"),
    "weights do not fit": lambda w, x: w.conv(x._replace(channels=7), 8),
    "does not count its padding": lambda w, x: w.pool(x, 3, 1, count_include_pad=0),
    "ceil_mode": lambda w, x: w.pool(x, 3, 2, ceil_mode=1),
    "window of this size": lambda w, x: w.pool(x, 4, 4),
    "not bilinear": lambda w, x: w.resize(x, w.image, mode="nearest"),
    "antialias": lambda w, x: w.resize(x, w.image, antialias=1),
    "asymmetric": lambda w, x: w.resize(x, x, coordinate_transformation_mode="asymmetric"),
    "mode CRD": lambda w, x: w.map("DepthToSpace", x, blocksize=2, mode="CRD"),
    "one bound": lambda w, x: w.map("Clip", x, np.float32(0)),
    "by scales": lambda w, x: w.map("Resize", x, "", np.float32([1, 1, 2, 2]), mode="linear"),
    "batch or the channels": lambda w, x: w.map(
        "Resize", x, "", "", np.int64([1, 4, 12, 16]), mode="linear"
    ),
    "anything but the channels": lambda w, x: w.map("ReduceSum", x, np.int64([2])),
    "missing a required argument": lambda w, x: w.map("ReduceSum", x, ""),
    "rounding to FP16": lambda w, x: w.map("Cast", x, to=TensorProto.FLOAT16),
    "drops its axis": lambda w, x: w.map("ReduceSum", x, np.int64([1]), keepdims=0),
    "joining along": lambda w, x: w.map("Concat", x, x, axis=2),
    "different shapes": lambda w, x: w.map("Add", x, w.pool(x, 3, 2)),
    "varies over the map": lambda w, x: w.map("Add", x, w.normal(1, 1, 12, 16)),
    "only the image can be transposed": lambda w, x: w.map("Transpose", x, perm=[0, 1, 2, 3]),
    "does not undo": mismatched_pair,
    "one positive scale": lambda w, x: w.quantize(x, np.full(8, 0.1), np.zeros(8, np.uint8)),
    "unexpected keyword": lambda w, x: w.map("Relu", x, alpha=0.1),
}


@pytest.mark.parametrize("reason", CASES)
def test_the_node_and_the_reason_are_named(reason):
    writer = GraphWriter(size=SIZE)
    last = CASES[reason](writer, writer.conv(writer.image, 8, stride=2))
    graph, card = writer.finish(last._replace(channels=8, stride=2))
    with pytest.raises(UnsupportedNodeError, match=reason) as refusal:
        compile_program(graph, card, 16)
    named = {f"the node {node.name!r}" for node in graph.node[-2:]}
    assert any(name in str(refusal.value) for name in named)


@pytest.mark.parametrize("size", [None, SIZE])
def test_logits_must_have_the_cards_stride(size):
    writer = GraphWriter(size=size)
    writer.conv(writer.image, 8, stride=2)
    graph, card = writer.finish()
    with pytest.raises(UnsupportedNodeError, match=r"'conv3'.* not the card's shape"):
        compile_program(graph, replace(card, output_stride=4), 16)
