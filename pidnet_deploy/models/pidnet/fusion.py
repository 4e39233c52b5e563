"""PIDNet's own exact rewrites for inference. They run once every `ConvBn` has been folded."""

from typing import cast

import torch
from torch import Tensor, nn

from pidnet_deploy.models.boundary import Bag
from pidnet_deploy.models.fusion import SiblingConvs, bias_of, folded_conv, rescale, take_bn
from pidnet_deploy.models.layers import ConvBn, ResidualBlock, upsample
from pidnet_deploy.models.pidnet.junctions import LightBag, Pag, attend, light_bag_inputs
from pidnet_deploy.models.pidnet.network import PIDNet


class MergedFork(nn.Module):
    """The detail and boundary branches start with one conv."""

    def __init__(self, detail: ResidualBlock, boundary: ResidualBlock) -> None:
        super().__init__()
        self.start = SiblingConvs(detail.conv1.conv, boundary.conv1.conv, relu=True)
        self.detail, self.detail_shortcut = detail.conv2, detail.shortcut
        self.boundary, self.shortcut = boundary.conv2, boundary.shortcut

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        detail, boundary = self.start(x)
        detail = self.detail(detail, self.detail_shortcut(x))
        return detail, self.boundary(boundary, self.shortcut(x))


class MergedPag(nn.Module):
    """The key's conv is composed with the lateral conv before it, so both read the context."""

    def __init__(self, pag: Pag) -> None:
        super().__init__()
        lateral, key = pag.lateral.conv, pag.key.conv
        matrix = key.weight.flatten(1)
        weight = torch.tensordot(matrix, lateral.weight, 1)
        composed = folded_conv(weight, matrix @ bias_of(lateral) + bias_of(key)).conv
        self.lateral = SiblingConvs(lateral, composed, relu=False)
        self.query = pag.query

    def forward(self, detail: Tensor, context: Tensor) -> Tensor:
        value, key = self.lateral(context)
        return attend(detail, self.query(detail), key, value)


class MergedLightBag(nn.Module):
    """A sum of two convs is one conv of both inputs."""

    def __init__(self, bag: LightBag) -> None:
        super().__init__()
        detail, context = bag.detail.conv, bag.context.conv
        weight = torch.cat([detail.weight, context.weight], 1)
        self.mix = folded_conv(weight, bias_of(detail) + bias_of(context))

    def forward(self, detail: Tensor, context: Tensor, boundary: Tensor) -> Tensor:
        inputs = light_bag_inputs(detail, upsample(context, detail), boundary)
        return self.mix(torch.cat(inputs, 1))


def merge_layers(network: PIDNet) -> None:
    """Merge convs, and fold the BN of Bag and of the head into the convs before them."""
    detail, boundary = network.fork.detail, cast(ResidualBlock, network.fork.boundary)
    if isinstance(detail, ResidualBlock) and not (detail.bottleneck or boundary.bottleneck):
        network.fork = MergedFork(detail, boundary)
    if isinstance(network.pag3, Pag):
        network.pag3, network.pag4 = MergedPag(network.pag3), MergedPag(cast(Pag, network.pag4))
    if isinstance(network.bag, LightBag):
        network.bag = MergedLightBag(network.bag)
    elif isinstance(network.bag, Bag):
        _fold_through_blend(network.bag, network)
    if isinstance(network.bag, MergedLightBag | Bag):
        rescale(network.bag.mix.conv, *take_bn(network.head.hidden))


def _fold_through_blend(bag: Bag, network: PIDNet) -> None:
    """Move Bag's BN into the four convs that end the detail and context branches.

    The weights of the blend and of the upsampling each add up to one, so both commute with it.
    An identity shortcut has no conv to take the scale, so the BN then stays in Bag.
    """
    detail, pyramid = network.detail5, network.pyramid
    if detail.bottleneck and isinstance(detail.shortcut, ConvBn):
        scale, shift = take_bn(bag.mix)
        for main, shortcut in (detail.conv3, detail.shortcut), (pyramid.compress, pyramid.shortcut):
            rescale(main.conv, scale, shift)
            rescale(shortcut.conv, scale, torch.zeros_like(shift))
