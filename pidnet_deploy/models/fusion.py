"""Exact rewrites for inference: BN folded into convs, and convs merged.

The arithmetic on weights is done in float64, so that only the final rounding is new.
"""

import copy
from typing import cast

import torch
from torch import Tensor, nn

from pidnet_deploy.models.junctions import Bag, LightBag, Pag, attend, light_bag_inputs
from pidnet_deploy.models.layers import BnReluConv, ConvBn, upsample
from pidnet_deploy.models.network import Fork, PIDNet


class ScaleShift(nn.Module):
    """A BN that has no conv to fold into."""

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.scale = nn.Parameter(scale.view(1, -1, 1, 1))
        self.shift = nn.Parameter(shift.view(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


class TwinConv(nn.Module):
    """Two convs of one input, computed as one."""

    def __init__(self, first: nn.Conv2d, second: nn.Conv2d, *, relu: bool) -> None:
        super().__init__()
        self.widths = [first.out_channels, second.out_channels]
        weight, bias = (
            torch.cat([first.weight, second.weight]),
            torch.cat([_bias(first), _bias(second)]),
        )
        self.unit = _unit(weight, bias, relu=relu)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        parts = self.unit(x).split(self.widths, 1)
        return parts[0], parts[1]


class MergedFork(nn.Module):
    """The detail and boundary branches start with one conv."""

    def __init__(self, fork: Fork) -> None:
        super().__init__()
        self.start = TwinConv(fork.detail.conv1.conv, fork.boundary.conv1.conv, relu=True)
        self.detail, self.boundary = fork.detail.conv2, fork.boundary.conv2
        self.shortcut = fork.boundary.shortcut

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        detail, boundary = self.start(x)
        return self.detail(detail, x), self.boundary(boundary, self.shortcut(x))


class MergedPag(nn.Module):
    """The key's conv is composed with the lateral conv before it, so both read the context."""

    def __init__(self, pag: Pag) -> None:
        super().__init__()
        lateral, key = pag.lateral.conv, pag.key.conv
        matrix = key.weight.flatten(1)
        weight = torch.tensordot(matrix, lateral.weight, 1)
        composed = _unit(weight, matrix @ _bias(lateral) + _bias(key)).conv
        self.lateral = TwinConv(lateral, composed, relu=False)
        self.query = pag.query

    def forward(self, detail: Tensor, context: Tensor) -> Tensor:
        value, key = self.lateral(context)
        return attend(detail, self.query(detail), key, value)


class MergedLightBag(nn.Module):
    """A sum of two convs is one conv of both inputs."""

    def __init__(self, bag: LightBag) -> None:
        super().__init__()
        detail, context = bag.detail.conv, bag.context.conv
        self.mix = _unit(
            torch.cat([detail.weight, context.weight], 1), _bias(detail) + _bias(context)
        )

    def forward(self, detail: Tensor, context: Tensor, boundary: Tensor) -> Tensor:
        inputs = light_bag_inputs(detail, upsample(context, detail), boundary)
        return self.mix(torch.cat(inputs, 1))


@torch.no_grad()
def fuse(model: PIDNet) -> PIDNet:
    """Return a copy that gives the same logits, with no BN and no auxiliary heads."""
    fused = copy.deepcopy(model).cpu().double().eval()
    fused.detail_head = fused.boundary_head = None
    for unit in fused.modules():
        if isinstance(unit, ConvBn):
            _fold(unit, unit.conv)

    fused.fork = MergedFork(cast(Fork, fused.fork))
    if isinstance(fused.pag3, Pag):
        fused.pag3, fused.pag4 = MergedPag(fused.pag3), MergedPag(cast(Pag, fused.pag4))
    if isinstance(fused.bag, LightBag):
        fused.bag = bag = MergedLightBag(fused.bag)
        _fold(fused.head.hidden, bag.mix.conv)
    elif isinstance(fused.bag, Bag):
        mix = fused.bag.mix
        _fold_through_blend(mix, fused)
        _fold(fused.head.hidden, mix.conv)
    _fold(fused.head.scores, fused.head.hidden.conv)

    for unit in list(fused.modules()):
        if isinstance(unit, BnReluConv) and isinstance(unit.bn, nn.BatchNorm2d):
            unit.bn = ScaleShift(*_take_bn(unit))
    return fused.float().requires_grad_(False).eval()


@torch.no_grad()
def fold_input_scale(fused: PIDNet) -> None:
    """Make a fused network take `pixels - 255 * mean`.

    The mean cannot fold as well: the first conv pads with zeros after normalisation.
    """
    weight = cast(ConvBn, fused.stem[0]).conv.weight
    weight.div_(255 * torch.tensor(fused.card.std, dtype=torch.float64)[:, None, None])


def _take_bn(unit: ConvBn | BnReluConv) -> tuple[Tensor, Tensor]:
    """Remove a unit's BN, and return it as a scale and a shift."""
    bn, unit.bn = cast(nn.BatchNorm2d, unit.bn), nn.Identity()
    scale = bn.weight / (bn.get_buffer("running_var") + bn.eps).sqrt()
    return scale, bn.bias - bn.get_buffer("running_mean") * scale


def _fold(unit: ConvBn | BnReluConv, producer: nn.Conv2d) -> None:
    """Move a unit's BN into the conv that feeds it."""
    _rescale(producer, *_take_bn(unit))


def _fold_through_blend(mix: BnReluConv, fused: PIDNet) -> None:
    """Move Bag's BN into the four convs that end the detail and context branches.

    The weights of the blend and of the upsampling each add up to one, so both commute with it.
    """
    scale, shift = _take_bn(mix)
    for main, shortcut in (
        (fused.detail5.conv3, cast(ConvBn, fused.detail5.shortcut)),
        (fused.pyramid.compress, fused.pyramid.shortcut),
    ):
        _rescale(main.conv, scale, shift)
        _rescale(shortcut.conv, scale, torch.zeros_like(shift))


def _rescale(conv: nn.Conv2d, scale: Tensor, shift: Tensor) -> None:
    conv.bias = nn.Parameter(_bias(conv) * scale + shift)
    conv.weight.mul_(scale[:, None, None, None])


def _bias(conv: nn.Conv2d) -> Tensor:
    return conv.weight.new_zeros(conv.out_channels) if conv.bias is None else conv.bias


def _unit(weight: Tensor, bias: Tensor, *, relu: bool = False) -> ConvBn:
    with torch.device("meta"):
        unit = ConvBn(weight.shape[1], weight.shape[0], weight.shape[2], relu=relu)
    unit.conv.weight, unit.conv.bias = nn.Parameter(weight), nn.Parameter(bias)
    unit.bn = nn.Identity()
    return unit
