"""The `cuda` backend's kernels against ONNX Runtime: on a GPU, or else in Triton's interpreter."""

import pytest
import torch

from pidnet_deploy.compiler.ir import UnsupportedNodeError
from tests.compiler.cases import CASES, case_graph, u_net
from tests.compiler.graphs import (
    GraphWriter,
    assert_close,
    random_graph,
    random_images,
    run_onnxruntime,
)

pytest.importorskip("triton")
from pidnet_deploy.compiler.cuda.network import Network

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE == "cuda")


def compare(graph, card, dtype=torch.float32, size=(11, 14), every_option=False):
    """Each pass takes the next option of every step. Return the steps."""
    network, images = Network(graph, card, DEVICE, dtype), random_images(size, 2)
    expected = run_onnxruntime(graph, images)
    options = {step: step.options(images.shape[:3], dtype) for step in network.steps}
    for index in range(max(map(len, options.values())) if every_option else 1):

        def choose(step, launch, index=index):
            return options[step][index % len(options[step])]

        found = network.run(torch.tensor(images, device=DEVICE), choose).cpu().numpy()
        assert_close(found, expected, max(4 * torch.finfo(dtype).eps, 2e-5))
    return network.steps


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_each_kernel_at_odd_shapes(name, dtype):
    every_option = DEVICE == "cuda" or name in ("stem", "residual")
    compare(*case_graph(name), dtype, every_option=every_option)


def test_halving_and_doubling():
    compare(*u_net((7, 10)), size=(7, 10))


def test_the_mean_of_a_large_map():
    writer = GraphWriter(size=(23, 24))
    x = writer.conv(writer.image, 5, 1)
    steps = compare(*writer.finish(writer.map("Mul", x, writer.pool(x, 0, 1))), size=(23, 24))
    assert any(term.op == "row_mean" for step in steps for term in step.step.terms)


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "stride"),
    [(64, 96, 3, 2), (112, 150, 1, 1), (16, 48, 3, 1), (48, 16, 3, 2)],
)
def test_wide_and_narrow_convs_in_every_tile(inputs, outputs, size, stride):
    writer = GraphWriter()
    writer.conv(writer.conv(writer.image, inputs, stride=2), outputs, size, stride)
    compare(*writer.finish(), torch.float16, every_option=True)


def test_cudnn_is_offered_for_the_forms_that_it_fuses():
    writer = GraphWriter()
    x = writer.map("Relu", writer.conv(writer.image, 20, stride=2))
    inner = writer.map("Relu", writer.conv(x, 12))
    block = writer.map("Relu", writer.map("Add", writer.conv(inner, 20), x))
    part = writer.split(writer.conv(block, 40), 20, 20)[1]
    writer.map("Relu", writer.conv(writer.map("Relu", writer.conv(part, 8)), 3))
    steps = compare(*writer.finish())
    assert [bool(step.cudnn) for step in steps] == [False, True, True, False, False, False]
    assert steps[2].cudnn.residual is steps[0].output


def test_int8_is_refused():
    writer = GraphWriter(byte_image=True)
    writer.conv(writer.image, 4, int8=True)
    with pytest.raises(UnsupportedNodeError, match="no INT8 kernels"):
        Network(*writer.finish(), DEVICE, torch.float16)


@pytest.mark.parametrize("seed", range(200, 206))
def test_random_graphs(seed):
    compare(*random_graph(seed, size=(7, 10) if seed % 2 else None), size=(7, 10))
