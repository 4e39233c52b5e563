"""How much each channel matters: the Fisher information of a gate that multiplies it.

That is the curvature of the KL divergence between the network's outputs with and without the
channel. It needs no labels.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from pidnet_deploy.compression.channels import ChannelGraph
from pidnet_deploy.training.distributed import has_bf16
from pidnet_deploy.training.losses import TEMPERATURE

_RAREST_SHARE = 0.01  # of the pixels; a rarer class's pixels weigh little more than such a class's


def channel_importance(
    graph: ChannelGraph, batches: Iterable[Tensor], seed: int
) -> dict[int, Tensor]:
    """Score the channels of each group that can be pruned, on batches of normalised images.

    BN uses each batch's own statistics, since training soon makes up for a shifted mean.
    """
    widths = {group: width for group, width in graph.widths.items() if group not in graph.fixed}
    totals = {group: torch.zeros(width) for group, width in widths.items()}
    random = torch.Generator().manual_seed(seed)
    graph.traced.train()
    for images in batches:
        gates = {
            group: images.new_ones(len(images), width, 1, 1, requires_grad=group in widths)
            for group, width in graph.widths.items()
        }
        with torch.autocast(images.device.type, torch.bfloat16, has_bf16(str(images.device))):
            logits = _GatedNetwork(graph, gates).run(images).float()
        slopes = torch.autograd.grad(
            logits,
            [gates[group] for group in widths],
            _random_gradient(logits.detach(), random),
            materialize_grads=True,
        )
        for total, slope in zip(totals.values(), slopes, strict=True):
            total += slope.square().sum((0, 2, 3)).cpu()
    graph.traced.eval()
    return totals


def _random_gradient(logits: Tensor, random: torch.Generator) -> Tensor:
    """Draw a gradient whose covariance at each pixel is the softmax's Fisher matrix.

    Pixels are weighted so that every class counts about alike, as it does in mIoU.
    """
    probabilities = (logits / TEMPERATURE).softmax(1)
    noise = probabilities.sqrt() * torch.randn(logits.shape, generator=random).to(logits.device)
    gradient = noise - probabilities * noise.sum(1, keepdim=True)
    rarity = 1 / (probabilities.mean((0, 2, 3), keepdim=True) + _RAREST_SHARE)
    return gradient * (probabilities * rarity).sum(1, keepdim=True).sqrt()


class _GatedNetwork(fx.Interpreter):
    """Runs the network with a gate of 1, for each image and channel, wherever that is read."""

    def __init__(self, graph: ChannelGraph, gates: dict[int, Tensor]) -> None:
        super().__init__(graph.traced)
        self._readers, self._gates = graph.readers, gates

    def fetch_args_kwargs_from_env(self, n: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, options = super().fetch_args_kwargs_from_env(n)
        if layout := self._readers.get(n):
            gate = torch.cat([self._gates[group] for group in layout], 1)
            args = args[0] * gate.to(args[0].dtype), *args[1:]
        return args, options
