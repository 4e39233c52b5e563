import pytest

from pidnet_deploy.conversion.convert import network_graph
from pidnet_deploy.export.blocks import conv_blocks, pooled_convs
from tests.networks import random_model


def graph(seed):
    model = random_model(seed)
    return network_graph(model, model.card).graph


@pytest.mark.parametrize("seed", [0, 1])  # PAPPM and DAPPM
def test_the_pooled_convs_end_where_the_pyramid_does(seed):
    convs = [node.name for node in graph(seed).node if node.op_type == "Conv"]
    pooled = ("pyramid.scales", "pyramid.mix", "pyramid.compress")
    assert pooled_convs(graph(seed)) == [[name for name in convs if name.startswith(pooled)]]


def test_every_conv_is_in_one_block():
    blocks = conv_blocks(whole := graph(0))
    convs = [node.name for node in whole.node if node.op_type == "Conv"]
    assert sorted(name for block in blocks for name in block) == sorted(convs)
    residual = ["stem.2.0.conv1", "stem.2.0.shortcut", "stem.2.0.conv2"]
    assert blocks[:3] == [["stem.0"], ["stem.1"], residual]
    assert pooled_convs(whole)[0] in blocks
