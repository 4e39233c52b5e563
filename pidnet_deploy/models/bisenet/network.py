"""BiSeNet's spatial path, and its context path on a ResNet."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pidnet_deploy.models.bisenet.config import BiSeNetConfig
from pidnet_deploy.models.boundary import AdbBag
from pidnet_deploy.models.config import width_after
from pidnet_deploy.models.layers import ConvBn, Head, initialise, stage
from pidnet_deploy.models.network import Network, Outputs


class ChannelAttention(nn.Module):
    """A conv, whose channels are then weighted by their means over the image.

    With `residual`, this is the feature fusion module, and otherwise attention refinement.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int, *, residual: bool = False) -> None:
        super().__init__()
        self.features = ConvBn(inputs, outputs, kernel, relu=True)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.gate = ConvBn(outputs, outputs, 1)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        x = self.features(x)
        weighted = x * self.gate(self.pool(x)).sigmoid()
        return weighted + x if self.residual else weighted


class PlainHead(nn.Module):
    """A 3x3 conv with BN and ReLU, and a 1x1 conv to the logits."""

    def __init__(self, inputs: int, inner: int, outputs: int) -> None:
        super().__init__()
        self.hidden, self.scores = ConvBn(inputs, inner, 3, relu=True), nn.Conv2d(inner, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(self.hidden(x))


def _repeat(x: Tensor, like: Tensor) -> Tensor:
    """Double the size. Unlike a scale factor, that of `like` works for every image size."""
    return functional.interpolate(x, like.shape[2:], mode="nearest")


class BiSeNet(Network):
    """Normalised NCHW images to logits at 1/8 size, rounded up."""

    def __init__(self, config: BiSeNetConfig, classes: int, *, auxiliary: bool = True) -> None:
        super().__init__()
        at8, at16, at32 = (each[-1].width for each in (config.stage2, config.stage3, config.stage4))
        context32, context16, context8 = config.context_widths
        spatial, boundary = config.spatial_widths, config.boundary

        self.stem, self.pool = ConvBn(3, config.stem, 7, 2, relu=True), nn.MaxPool2d(3, 2, 1)
        self.stage1 = stage(config.stem, config.stage1, relu=True)
        self.stage2 = stage(width_after(config.stage1, config.stem), config.stage2, 2, relu=True)
        self.stage3 = stage(at8, config.stage3, 2, relu=True)
        self.stage4 = stage(at16, config.stage4, 2, relu=True)

        self.mean, self.whole = nn.AdaptiveAvgPool2d(1), ConvBn(at32, context32, 1, relu=True)
        self.refine32 = ChannelAttention(at32, context32, 3)
        self.up16 = ConvBn(context32, context16, 3, relu=True)
        self.refine16 = ChannelAttention(at16, context16, 3)
        self.up8 = ConvBn(context16, context8, 3, relu=True)

        self.spatial = nn.ModuleList(
            ConvBn(inputs, outputs, kernel, 2 if kernel > 1 else 1, relu=True)
            for inputs, outputs, kernel in zip((3, *spatial), spatial, (7, 3, 3, 1), strict=False)
        )
        self.fusion = self.adb = None
        if boundary:
            self.adb = AdbBag(boundary, spatial[2], at16, at32)
        else:
            inputs = spatial[3] + context8
            self.fusion = ChannelAttention(inputs, config.fusion_width, 1, residual=True)

        self.head = PlainHead(config.fusion_width, config.head_width, classes)
        self.head8 = self.head16 = self.boundary_head = None
        if auxiliary:
            self.head8 = PlainHead(context8, config.auxiliary_widths[0], classes)
            self.head16 = PlainHead(context16, config.auxiliary_widths[1], classes)
        if auxiliary and boundary:
            self.boundary_head = Head(boundary.blocks[1].width, boundary.head_width, 1)
        initialise(self)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self._trunk(x)[0])

    def forward_training(self, x: Tensor) -> Outputs:
        if self.head8 is None or self.head16 is None:
            raise ValueError("this network has no auxiliary heads")
        features, context8, context16, edges = self._trunk(x)
        boundary = self.boundary_head(edges) if self.boundary_head else None
        auxiliary = self.head8(context8), self.head16(context16)
        return Outputs(self.head(features), features, auxiliary, boundary)

    def _trunk(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        at8 = self.stage2(self.stage1(self.pool(self.stem(x))))
        at32 = self.stage4(at16 := self.stage3(at8))
        context16 = self.up16(_repeat(self.refine32(at32) + self.whole(self.mean(at32)), at16))
        context8 = self.up8(_repeat(self.refine16(at16) + context16, at8))

        trunk = self.spatial[2](self.spatial[1](self.spatial[0](x)))
        detail = self.spatial[3](trunk)
        if self.adb:
            features, edges = self.adb(trunk, at16, at32, detail, context8)
            return features, context8, context16, edges
        assert self.fusion
        return self.fusion(torch.cat([detail, context8], 1)), context8, context16, None
