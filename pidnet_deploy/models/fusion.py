"""Exact rewrites for inference: BN folded into convs, and tools for an architecture's own merges.

The arithmetic on weights is done in float64, so that only the final rounding is new.
"""

import copy
from typing import cast

import torch
from torch import Tensor, nn

from pidnet_deploy.models.layers import BnReluConv, ConvBn, Head
from pidnet_deploy.models.network import Network
from pidnet_deploy.models.registry import variant_of


class ScaleShift(nn.Module):
    """A BN that has no conv to fold into."""

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.scale = nn.Parameter(scale.view(1, -1, 1, 1))
        self.shift = nn.Parameter(shift.view(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


class SiblingConvs(nn.Module):
    """Two convs of one input, computed as one conv and a split."""

    def __init__(self, first: nn.Conv2d, second: nn.Conv2d, *, relu: bool) -> None:
        super().__init__()
        self.widths = [first.out_channels, second.out_channels]
        weight = torch.cat([first.weight, second.weight])
        self.unit = folded_conv(weight, torch.cat([bias_of(first), bias_of(second)]), relu=relu)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        parts = self.unit(x).split(self.widths, 1)
        return parts[0], parts[1]


@torch.no_grad()
def fuse(model: Network) -> Network:
    """Return a copy that gives the same logits, with no BN and only the main head."""
    architecture = variant_of(model.card, "the model").architecture
    fused = copy.deepcopy(model).cpu().double().eval()
    for head in architecture.heads[1:]:
        setattr(fused, head.module, None)
    for module in fused.modules():
        if isinstance(module, ConvBn):
            rescale(module.conv, *take_bn(module))
        elif isinstance(module, Head):
            rescale(module.hidden.conv, *take_bn(module.scores))
    architecture.merge_layers(fused)
    for module in list(fused.modules()):
        if isinstance(module, BnReluConv) and isinstance(module.bn, nn.BatchNorm2d):
            module.bn = ScaleShift(*take_bn(module))
    return fused.float().requires_grad_(False).eval()


def take_bn(unit: ConvBn | BnReluConv) -> tuple[Tensor, Tensor]:
    """Remove a unit's BN, and return it as a scale and a shift."""
    bn, unit.bn = cast(nn.BatchNorm2d, unit.bn), nn.Identity()
    scale = bn.weight / (bn.get_buffer("running_var") + bn.eps).sqrt()
    return scale, bn.bias - bn.get_buffer("running_mean") * scale


def rescale(conv: nn.Conv2d, scale: Tensor, shift: Tensor) -> None:
    """Make a conv compute `output * scale + shift`."""
    conv.bias = nn.Parameter(bias_of(conv) * scale + shift)
    conv.weight.mul_(scale[:, None, None, None])


def bias_of(conv: nn.Conv2d) -> Tensor:
    """Return a conv's bias, or zeros if it has none."""
    return conv.weight.new_zeros(conv.out_channels) if conv.bias is None else conv.bias


def folded_conv(weight: Tensor, bias: Tensor, *, relu: bool = False) -> ConvBn:
    """Return a unit of stride 1 with these weights and no BN."""
    with torch.device("meta"):
        unit = ConvBn(weight.shape[1], weight.shape[0], weight.shape[2], relu=relu)
    unit.conv.weight, unit.conv.bias = nn.Parameter(weight), nn.Parameter(bias)
    unit.bn = nn.Identity()
    return unit
