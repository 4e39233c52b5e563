from dataclasses import replace

import pytest

from pidnet_deploy.compiler import ops
from pidnet_deploy.compiler.ir import Graph, InvalidGraphError, Type, make_node
from tests.compiler.graphs import GraphWriter


@pytest.fixture
def graph():
    writer = GraphWriter()
    writer.map("Relu", writer.conv(writer.image, 20, stride=2))
    return writer.read()


def test_a_graph_prints_its_nodes_with_their_types(graph):
    lines = str(graph).splitlines()
    assert lines[0] == "%0 = Input() : uint8[N, H, W, 3]  # image"
    assert lines[-2:] == [
        "%7 = Conv(stride=2, groups=1, dilation=1) %6 %2 %3 : float32[N, 20, H/2, W/2]  # conv3",
        "%8 = Elementwise(kind='relu', parameters=()) %7 : float32[N, 20, H/2, W/2]  # relu4",
    ]


def test_a_dynamic_shape_resolves_by_rounding_up(graph):
    assert graph.output.type.resolve((4, 7, 10)) == (4, 20, 4, 5)


def test_verifying_finds_a_wrong_type_and_a_wrong_order(graph):
    graph.verify()
    *earlier, last = graph.nodes
    with pytest.raises(InvalidGraphError, match=r"relu4.* should be float32\[N, 20, H/2, W/2\]"):
        Graph((*earlier, replace(last, type=Type((1, 20, 4, 5))))).verify()
    with pytest.raises(InvalidGraphError, match=r"relu4.* before one of its inputs"):
        Graph((last, *earlier)).verify()


def test_a_rewrite_infers_later_types_again_and_drops_what_is_unused(graph):
    def narrow(node, inputs):
        return make_node("first", ops.Slice(0, 2), inputs[0]) if node.name == "conv3" else None

    rewritten = graph.rewrite(narrow)
    rewritten.verify()
    assert str(rewritten.output.type) == "float32[N, 2, H, W]"
    assert len(rewritten.nodes) == len(graph.nodes) - 2  # the conv's weights and bias
