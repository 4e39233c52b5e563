import numpy as np

from pidnet_deploy.conversion.splits import separate_convs
from tests.compiler.graphs import GraphWriter, random_images, run_onnxruntime


def test_a_split_conv_of_odd_widths_becomes_two_that_compute_the_same():
    writer = GraphWriter()
    first, second = writer.split(writer.map("Relu", writer.conv(writer.image, 25)), 20, 5)
    writer.concat(second, first)
    graph, images = writer.finish()[0], random_images((9, 11))
    expected = run_onnxruntime(graph, images)
    separate_convs(graph)
    kinds = [node.op_type for node in graph.node]
    assert (kinds.count("Split"), kinds.count("Conv"), kinds.count("Relu")) == (0, 2, 2)
    np.testing.assert_allclose(run_onnxruntime(graph, images), expected, atol=1e-5)
