"""DDRNet's two branches, which exchange features in both directions."""

from torch import Tensor, nn

from pidnet_deploy.models.boundary import AdbBag
from pidnet_deploy.models.config import width_after
from pidnet_deploy.models.ddrnet.config import DDRNetConfig
from pidnet_deploy.models.layers import ConvBn, Head, ResidualBlock, initialise, stage, upsample
from pidnet_deploy.models.network import Network, Outputs
from pidnet_deploy.models.pyramid import Pyramid


class DDRNet(Network):
    """Normalised NCHW images to logits at 1/8 size, rounded up."""

    def __init__(self, config: DDRNetConfig, classes: int, *, auxiliary: bool = True) -> None:
        super().__init__()
        trunk, boundary = config.stage2[-1].width, config.boundary
        context3, context4 = config.context3[-1].width, config.context4[-1].width
        detail3 = width_after(config.detail3, trunk)
        detail4, detail5 = width_after(config.detail4, detail3), config.detail5.width

        self.stem = nn.Sequential(
            ConvBn(3, config.stem[0], 3, 2, relu=True, bias=True),
            ConvBn(*config.stem, 3, 2, relu=True, bias=True),
            stage(config.stem[1], config.stage1, relu=True),
            stage(width_after(config.stage1, config.stem[1]), config.stage2, 2, relu=True),
        )
        self.context3 = stage(trunk, config.context3, 2, relu=False)
        self.detail3 = stage(trunk, config.detail3, relu=False)
        self.down3, self.up3 = ConvBn(detail3, context3, 3, 2), ConvBn(context3, detail3, 1)

        self.context4 = stage(context3, config.context4, 2, relu=False)
        self.detail4 = stage(detail3, config.detail4, relu=False)
        self.down4 = nn.Sequential(
            ConvBn(detail4, config.down4_width, 3, 2, relu=True),
            ConvBn(config.down4_width, context4, 3, 2),
        )
        self.up4 = ConvBn(context4, detail4, 1)

        self.context5 = stage(context4, config.context5, 2, relu=False)
        self.detail5 = ResidualBlock(detail4, config.detail5, relu=False)
        widths = config.context5[-1].width, detail5, config.pyramid_width
        self.pyramid = Pyramid(*widths, config.pyramid_paths, "dappm")
        self.adb = AdbBag(boundary, trunk, context3, context4) if boundary else None

        self.head = Head(boundary.fusion_width if boundary else detail5, config.head_width, classes)
        self.detail_head = Head(detail3, config.detail_head_width, classes) if auxiliary else None
        self.boundary_head = None
        if boundary and auxiliary:
            self.boundary_head = Head(boundary.blocks[1].width, boundary.head_width, 1)
        initialise(self)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self._trunk(x)[0])

    def forward_training(self, x: Tensor) -> Outputs:
        if self.detail_head is None:
            raise ValueError("this network has no auxiliary heads")
        features, detail3, edges = self._trunk(x)
        boundary = self.boundary_head(edges) if self.boundary_head else None
        return Outputs(self.head(features), features, (self.detail_head(detail3),), boundary)

    def _trunk(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x = self.stem(x)
        context, detail = self.context3(x), self.detail3(x)
        context3 = (self.down3(detail.relu()) + context).relu_()
        detail3 = upsample(self.up3(context.relu()), detail) + detail

        context, detail = self.context4(context3), self.detail4(detail3.relu())
        context4 = (self.down4(detail.relu()) + context).relu_()
        detail = self.detail5((upsample(self.up4(context.relu()), detail) + detail).relu_())

        context = self.pyramid(self.context5(context4))
        if self.adb is None:
            return detail + upsample(context, detail), detail3, None
        features, edges = self.adb(x, context3, context4, detail, context)
        return features, detail3, edges
