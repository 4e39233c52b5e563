"""Each pass alone: what it does to the graph, and that the result computes the same."""

from functools import partial

import numpy as np
import pytest

from pidnet_deploy.compiler import ops
from pidnet_deploy.compiler.from_onnx import from_onnx
from pidnet_deploy.compiler.ir import QuantParams
from pidnet_deploy.compiler.passes.activations import join_activations
from pidnet_deploy.compiler.passes.broadcasts import expand_broadcasts
from pidnet_deploy.compiler.passes.concats import sink_concats
from pidnet_deploy.compiler.passes.constants import fold_constants
from pidnet_deploy.compiler.passes.fusion import choose_stored
from pidnet_deploy.compiler.passes.groups import split_grouped_convs
from pidnet_deploy.compiler.passes.image import fold_image
from pidnet_deploy.compiler.passes.padding import pad_channels
from pidnet_deploy.compiler.passes.pools import split_global_pools
from pidnet_deploy.compiler.passes.qdq import fold_qdq
from tests.compiler.graphs import (
    GraphWriter,
    assert_close,
    assert_close_but_for_rounding,
    random_graph,
    random_images,
    run_onnxruntime,
)
from tests.compiler.interpreter import interpret

IMAGES = random_images((13, 18), 2)


def kinds(graph):
    return [type(node.op).__name__ for node in graph.nodes if not isinstance(node.op, ops.Constant)]


@pytest.mark.parametrize("int8", [False, True])
def test_no_pass_changes_what_a_random_graph_computes(int8):
    check = assert_close_but_for_rounding if int8 else assert_close
    for seed in range(40):
        onnx_graph, card = random_graph(seed, int8=int8, size=(13, 18) if seed % 3 else None)
        graph, expected = from_onnx(onnx_graph), run_onnxruntime(onnx_graph, IMAGES)
        for run in (
            lambda graph: graph,
            fold_image,
            fold_qdq,
            fold_constants,
            join_activations,
            split_global_pools,
            expand_broadcasts,
            partial(split_grouped_convs, lanes=8),
            sink_concats,
            partial(pad_channels, lanes=8),
        ):
            graph = run(graph)
            graph.verify()
            check(interpret(graph, IMAGES)[:, : len(card.classes)], expected)


def test_the_image_takes_its_mean_or_its_quantisation():
    [image] = fold_image(GraphWriter().read()).nodes
    assert (image.op.mean, str(image.type)) == ((123.5, 116, 104), "float32[N, 3, H, W]")
    [image, _] = fold_image(GraphWriter(byte_image=True).read()).nodes
    assert image.type.quant == QuantParams(1 / 64, 128)


def test_quantised_weights_fold_to_their_values():
    writer = GraphWriter()
    weights, scales = np.float32([[[[0.26]]] * 3, [[[-99]]] * 3]), np.float32([0.1, 0.5])
    integers = writer.node("QuantizeLinear", weights, scales, np.int8([0, 1]), axis=0)
    folded = writer.node("DequantizeLinear", integers, scales, np.int8([0, 1]), axis=0)
    writer.map("Conv", writer.image, folded)
    conv = fold_constants(writer.read()).output
    np.testing.assert_allclose(conv.inputs[1].op.values[:, 0, 0, 0], [0.3, -64.5], 1e-6)


def test_qdq_gives_integer_weights_only_to_convs_of_bytes():
    writer = GraphWriter()
    x = writer.quantize(writer.conv(writer.image, 4, int8=True), 0.5, np.int8(-3))
    writer.concat(
        writer.conv(writer.quantize(x, 0.5, np.int8(-3)), 4, int8=True), writer.conv(x, 4)
    )
    graph = fold_qdq(fold_image(writer.read()))
    first, integer, plain = (node for node in graph.nodes if isinstance(node.op, ops.Conv))
    assert [conv.inputs[1].type.dtype for conv in (first, integer)] == ["float32", "int8"]
    assert integer.inputs[0].type.quant == QuantParams(0.5, 125)
    assert plain.inputs[0].op == ops.ToFloat()
    assert kinds(graph).count("Quantize") == 1


def test_a_pooled_gate_is_resized_and_a_constant_is_flattened():
    writer = GraphWriter(size=(4, 6))
    gated = writer.map("Mul", writer.image, writer.pool(writer.image, 0, 1))
    writer.map("Add", gated, np.ones((1, 3, 4, 6), np.float32))
    product, constant = expand_broadcasts(fold_image(writer.read())).output.inputs
    assert (product.inputs[1].op, constant.type.shape) == (ops.Resize((4, 6)), (3, 1, 1))


@pytest.mark.parametrize(
    ("groups", "widths"), [(2, [20, 20]), (8, [15, 15, 10]), (20, [16, 16, 8])]
)
def test_narrow_groups_share_a_conv(groups, widths):
    writer = GraphWriter()
    writer.conv(writer.conv(writer.image, 40), 40, group=groups)
    convs = split_grouped_convs(writer.read(), 16).output.inputs
    assert [(conv.op.groups, conv.type.channels) for conv in convs] == [(1, n) for n in widths]


def test_arithmetic_moves_inside_a_concatenation():
    writer = GraphWriter()
    joined = writer.concat(writer.concat(writer.image, writer.image), writer.conv(writer.image, 2))
    writer.map("Relu", writer.map("Mul", joined, writer.normal(8, 1, 1)))
    graph = sink_concats(fold_image(writer.read()))
    assert [part.op for part in graph.output.inputs] == [ops.Elementwise("relu")] * 3
    assert kinds(graph).count("Concat") == 1


def test_padding_starts_each_slice_on_a_vector_with_no_extra_conv():
    writer = GraphWriter()
    first, second = writer.split(writer.map("Relu", writer.conv(writer.image, 32)), 20, 12)
    writer.map("Mul", first, writer.sum(second))
    graph = pad_channels(fold_image(writer.read()), 16)
    [conv] = [node for node in graph.nodes if isinstance(node.op, ops.Conv)]
    slices = [node.op for node in graph.nodes if isinstance(node.op, ops.Slice)]
    assert (conv.type.channels, slices) == (48, [ops.Slice(0, 32), ops.Slice(32, 48)])


def test_fusion_stores_conv_inputs_shared_convs_and_the_second_of_two():
    writer = GraphWriter()
    x = writer.map("Relu", writer.conv(writer.image, 16))
    main, shortcut = writer.conv(x, 16), writer.conv(x, 16, 1)
    shared = writer.map("Add", main, shortcut)
    cheap = writer.map("Sigmoid", shared)
    last = writer.map("Add", writer.map("Mul", cheap, shared), cheap)
    stored = {node.name for node in choose_stored(fold_image(writer.read()))}
    assert stored == {each.name for each in (writer.image, x, shortcut, shared, last)}


def test_fusion_stores_a_convs_bytes_and_not_their_sigmoid():
    writer = GraphWriter()
    gate = writer.map("Sigmoid", writer.quantize(writer.conv(writer.image, 16)))
    writer.map("Mul", gate, gate)
    stored = choose_stored(fold_qdq(fold_image(writer.read())))
    assert sorted(type(node.op).__name__ for node in stored) == ["Elementwise", "Image", "Quantize"]


def test_fusion_bounds_an_expression_that_doubles_at_each_step():
    writer = GraphWriter()
    x = writer.conv(writer.image, 16)
    for _ in range(60):
        x = writer.map("Mul", x, x)
    assert 10 <= len(choose_stored(fold_image(writer.read()))) <= 14


@pytest.mark.parametrize(("gate", "joined"), [("Sigmoid", "silu"), ("HardSigmoid", "hard_swish")])
def test_a_map_times_its_own_gate_stays_in_its_convs_kernel(gate, joined):
    writer = GraphWriter()
    x = writer.conv(writer.image, 8)
    writer.map("Mul", writer.map(gate, x), x)
    graph = join_activations(fold_image(writer.read()))
    assert graph.output.op.kind == joined
    assert choose_stored(graph) == {graph.output.inputs[0].inputs[0], graph.output}
