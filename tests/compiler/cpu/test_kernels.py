"""The CPU's kernels against ONNX Runtime: each at odd shapes, and then in random graphs."""

from contextlib import closing

import numpy as np
import pytest

from pidnet_deploy.codegen.llvm import INT32, POINTER
from pidnet_deploy.codegen.machine_code import Function, host_function
from pidnet_deploy.codegen.target import LINE, host
from pidnet_deploy.compiler.cpu.model import CpuModel
from pidnet_deploy.compiler.cpu.workspace import Workspace
from pidnet_deploy.compiler.ir import UnsupportedNodeError
from pidnet_deploy.core.workers import Workers
from tests.compiler.cases import CASES, case_graph, u_net
from tests.compiler.graphs import (
    GraphWriter,
    assert_close,
    assert_close_but_for_rounding,
    random_graph,
    random_images,
    run_onnxruntime,
)
from tests.support import AVX2, needs_native

pytestmark = needs_native
SIZES = (1, 1), (2, 67), (37, 5), (43, 53)


def compare(graph, card, target=None, check=assert_close, sizes=SIZES):
    """Return the kinds of kernel that ran."""
    model = CpuModel(graph, card, target or host())
    with closing(Workers(3)) as workers:
        for size in sizes:
            workspace, images = Workspace.of(model, size, 3), random_images(size, 2)
            # The second image finds the first one's values in every buffer.
            found = []
            for image in images:
                workspace.schedule.run(image, workers)
                found.append(workspace.logits[..., : model.classes].transpose(2, 0, 1).copy())
            check(np.stack(found), run_onnxruntime(graph, images))
    return {type(kernel).__name__ for kernel in model.kernels}


@pytest.mark.parametrize("name", CASES)
def test_each_kernel_at_odd_shapes(name):
    kernels = compare(*case_graph(name))
    assert ("Stem" in kernels) == (name == "stem") != ("CopyImage" in kernels)
    assert ("Winograd" in kernels) == name.startswith(("residual", "pyramid", "gates", "dilated"))
    assert ("Depthwise" in kernels) == name.startswith("depthwise")


@pytest.mark.parametrize("size", [(2, 2), (7, 19), (24, 32)])
@pytest.mark.parametrize("int8", [False, True])
def test_halving_and_doubling(size, int8):
    check = assert_close_but_for_rounding if int8 else assert_close
    compare(*u_net(size, int8), check=check, sizes=[size])


def test_narrower_vectors():
    assert compare(*case_graph("attention"), AVX2) == {"CopyImage", "Direct", "Pointwise"}


def int8_graph(stride):
    writer = GraphWriter(byte_image=True)
    x = writer.quantize(writer.conv(writer.image, 5, stride=stride, int8=True))
    x = writer.quantize(writer.conv(x, 37, stride=2, int8=True), zero=np.uint8(0))
    writer.conv(writer.split(x, 17, 20)[1], 3, int8=True)
    return writer.finish()


@pytest.mark.parametrize(("stride", "target"), [(1, None), (2, None), (2, AVX2)])
def test_int8_convs_at_odd_shapes(stride, target):
    kernels = compare(*int8_graph(stride), target, check=assert_close_but_for_rounding)
    assert kernels == {"Direct", "Stem" if stride == 2 else "CopyImage"}


def graph_with_equal_weights(weight):
    """Its conv reads bytes that are all 255, so every pair of products is as large as can be."""
    writer = GraphWriter()
    x = writer.map("Add", writer.conv(writer.image, 8), np.float32(1000))
    x, scales = writer.quantize(x, zero=np.uint8(0)), np.full(8, 1 / 64, np.float32)
    integers = np.full((8, 8, 1, 1), weight, np.int8)
    weights = writer.node("DequantizeLinear", integers, scales, np.zeros(8, np.int8), axis=0)
    writer.map("Conv", x, weights, writer.normal(8))
    return writer.finish()


@pytest.mark.parametrize("weight", [64, -64])
def test_7_bit_weights_do_not_saturate_without_vnni(weight):
    compare(*graph_with_equal_weights(weight), AVX2, sizes=[(3, 5)])


@pytest.mark.parametrize("weight", [65, -128])
def test_larger_weights_are_refused_without_vnni(weight):
    with pytest.raises(UnsupportedNodeError, match="more than 7 bits need VNNI"):
        CpuModel(*graph_with_equal_weights(weight), AVX2)


@pytest.mark.parametrize("scale", [1e-4, 0.7])
def test_a_quantised_value_that_is_not_stored_is_still_clamped_and_rounded(scale):
    writer = GraphWriter()
    quantised = writer.quantize(writer.conv(writer.image, 5), scale, np.uint8(55))
    writer.map("Add", quantised, np.float32(1))
    compare(*writer.finish(), sizes=[(9, 11)])


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(seed):
    size = (19, 26)
    compare(*random_graph(seed, size=size if seed % 2 else None), sizes=[size])


@pytest.mark.parametrize("seed", range(100, 104))
def test_random_int8_graphs(seed):
    compare(*random_graph(seed, int8=True), check=assert_close_but_for_rounding, sizes=[(19, 26)])


def test_a_kernels_stack_is_aligned_at_any_depth_of_calls():
    def emit(code):
        code.call("sched_yield", INT32)  # a function that calls none need not have a frame
        code.parameters[0].store(code.call("llvm.stacksave.p0", POINTER))

    kernel, address = host_function(Function("stack", (POINTER,), emit)), np.ones(1, np.uint64)

    def descend(depth):
        kernel(address)
        assert address[0] % LINE == 0
        return depth and [*map(descend, [depth - 1])]  # `map` deepens the C stack too

    descend(8)
