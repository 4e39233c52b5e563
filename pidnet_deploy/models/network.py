"""PIDNet (Xu, Xiong and Bhattacharyya, CVPR 2023)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pidnet_deploy.artifacts.card import MEAN, STD, Card
from pidnet_deploy.models.junctions import Addition, Bag, LightBag, NoLateral, Pag, Sum
from pidnet_deploy.models.layers import BasicBlock, Bottleneck, ConvBn, Head, stage
from pidnet_deploy.models.pyramid import Dappm, Pappm
from pidnet_deploy.models.variants import Variant


def normalise(pixels: Tensor, card: Card | None = None, *, channels_last: bool = False) -> Tensor:
    """Turn uint8 NHWC images into the network's input."""
    statistics = [card.mean, card.std] if card else [MEAN, STD]
    mean, std = torch.tensor(statistics, device=pixels.device)[..., None, None]
    planes = pixels.permute(0, 3, 1, 2)
    return (planes if channels_last else planes.contiguous()).float().div_(255).sub_(mean).div_(std)


class Heads(NamedTuple):
    """The outputs that training supervises, all at 1/8 size."""

    detail: Tensor
    main: Tensor
    boundary: Tensor


class Fork(nn.Module):
    """The first blocks of the detail and boundary branches, which read the same tensor."""

    def __init__(self, detail: BasicBlock, boundary: BasicBlock) -> None:
        super().__init__()
        self.detail = detail
        self.boundary = boundary

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.detail(x), self.boundary(x)


class PIDNet(nn.Module):
    """Normalised NCHW images to logits at 1/8 size, rounded up.

    The paper's P, I and D branches are `detail`, `context` and `boundary`. The numbers are its
    steps: context runs at 1/16, 1/32 and 1/64, and the other two stay at 1/8.
    """

    card: Card  # set by whatever supplies the weights

    def __init__(self, variant: Variant, classes: int, *, auxiliary: bool = True) -> None:
        super().__init__()
        c, depth = variant.width, variant.depth
        edge = 2 * c if variant.wide_boundary else c
        pyramid = {"pappm": Pappm, "dappm": Dappm}[variant.pyramid]
        lateral = {"pag": Pag, "add": Addition, "none": NoLateral}[variant.lateral]
        fusion = {"light-bag": LightBag, "bag": Bag, "add": Sum}[variant.fusion]

        self.stem = nn.Sequential(
            ConvBn(3, c, 3, 2, relu=True, bias=True),
            ConvBn(c, c, 3, 2, relu=True, bias=True),
            stage(c, c, depth, relu=True),
            stage(c, 2 * c, depth, 2, relu=True),
        )
        self.fork: nn.Module = Fork(
            BasicBlock(2 * c, 2 * c, relu=True), BasicBlock(2 * c, edge, relu=False)
        )

        self.context3 = stage(2 * c, 4 * c, variant.context_depth, 2, relu=True)
        self.context4 = stage(4 * c, 8 * c, variant.context_depth, 2, relu=True)
        self.context5 = nn.Sequential(Bottleneck(8 * c, 16 * c, 2), Bottleneck(16 * c, 16 * c))
        self.pyramid = pyramid(16 * c, variant.pyramid_width, 4 * c, variant.widest_pool)

        self.detail3 = stage(2 * c, 2 * c, depth - 1, relu=False)
        self.pag3: nn.Module = lateral(4 * c, 2 * c)
        self.detail4 = stage(2 * c, 2 * c, depth, relu=False)
        self.pag4: nn.Module = lateral(8 * c, 2 * c)
        self.detail5 = Bottleneck(2 * c, 4 * c)

        self.boundary_add3 = Addition(4 * c, edge, 3)
        self.boundary4 = (
            BasicBlock(edge, 2 * c, relu=False)
            if variant.wide_boundary
            else Bottleneck(edge, 2 * c)
        )
        self.boundary_add4 = Addition(8 * c, 2 * c, 3)
        self.boundary5 = Bottleneck(2 * c, 4 * c)

        self.bag: nn.Module = fusion(4 * c)
        self.head = Head(4 * c, variant.head_width, classes)
        self.detail_head = Head(2 * c, variant.head_width, classes) if auxiliary else None
        self.boundary_head = Head(2 * c, c, 1) if auxiliary else None

        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self._trunk(x)[0])

    def forward_heads(self, x: Tensor) -> Heads:
        """Return the main logits with those of the auxiliary heads."""
        return self.forward_features(x)[0]

    def forward_features(self, x: Tensor) -> tuple[Heads, Tensor]:
        """Return the heads, and the map that the main one reads."""
        if self.detail_head is None or self.boundary_head is None:
            raise ValueError("this network has no auxiliary heads")
        features, detail3, boundary4 = self._trunk(x)
        detail, boundary = self.detail_head(detail3), self.boundary_head(boundary4)
        return Heads(detail, self.head(features), boundary), features

    def _trunk(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.stem(x)
        detail, boundary = self.fork(x)

        context = self.context3(x)
        detail3 = self.pag3(self.detail3(detail), context)
        boundary = self.boundary_add3(boundary, context)

        context = self.context4(context)
        detail = self.pag4(self.detail4(detail3), context)
        boundary4 = self.boundary_add4(self.boundary4(boundary), context)

        context = self.pyramid(self.context5(context))
        features = self.bag(self.detail5(detail), context, self.boundary5(boundary4))
        return features, detail3, boundary4
