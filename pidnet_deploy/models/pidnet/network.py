"""PIDNet's three branches."""

from typing import NamedTuple

from torch import Tensor, nn

from pidnet_deploy.models.boundary import Addition, Bag
from pidnet_deploy.models.config import width_after
from pidnet_deploy.models.layers import ConvBn, Head, ResidualBlock, initialise, stage
from pidnet_deploy.models.network import Network, Outputs
from pidnet_deploy.models.pidnet.config import PIDNetConfig
from pidnet_deploy.models.pidnet.junctions import LightBag, NoLateral, Pag, Sum
from pidnet_deploy.models.pyramid import Pyramid


class Heads(NamedTuple):
    """The logits of the three heads, all at 1/8 size."""

    detail: Tensor
    main: Tensor
    boundary: Tensor


class Fork(nn.Module):
    """The first blocks of the detail and boundary branches, which read the same tensor."""

    def __init__(self, detail: nn.Module, boundary: nn.Module) -> None:
        super().__init__()
        self.detail = detail
        self.boundary = boundary

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.detail(x), self.boundary(x)


class PIDNet(Network):
    """Normalised NCHW images to logits at 1/8 size, rounded up.

    The paper's P, I and D branches are `detail`, `context` and `boundary`. The numbers are its
    steps: context runs at 1/16, 1/32 and 1/64, and the other two stay at 1/8.
    """

    def __init__(self, config: PIDNetConfig, classes: int, *, auxiliary: bool = True) -> None:
        super().__init__()
        # Each stage's output width. The order of the layers below is that of a run's saved
        # optimiser state and of the "random" weights, so it must not change.
        trunk = config.stage2[-1].width
        context3, context4 = config.context3[-1].width, config.context4[-1].width
        first_detail, other_details = config.detail3[:1], config.detail3[1:]
        detail3 = width_after(config.detail3, trunk)
        detail4, detail5 = width_after(config.detail4, detail3), config.detail5.width
        boundary3, boundary4 = config.boundary3.width, config.boundary4.width

        self.stem = nn.Sequential(
            ConvBn(3, config.stem[0], 3, 2, relu=True, bias=True),
            ConvBn(*config.stem, 3, 2, relu=True, bias=True),
            stage(config.stem[1], config.stage1, relu=True),
            stage(width_after(config.stage1, config.stem[1]), config.stage2, 2, relu=True),
        )
        self.fork: nn.Module = Fork(
            ResidualBlock(trunk, first_detail[0], relu=True) if first_detail else nn.Identity(),
            ResidualBlock(trunk, config.boundary3, relu=False),
        )

        self.context3 = stage(trunk, config.context3, 2, relu=True)
        self.context4 = stage(context3, config.context4, 2, relu=True)
        self.context5 = stage(context4, config.context5, 2, relu=False)
        widths = config.context5[-1].width, detail5, config.pyramid_width
        self.pyramid = Pyramid(*widths, config.pyramid_paths, config.pyramid, config.widest_pool)

        self.detail3 = stage(width_after(first_detail, trunk), other_details, relu=False)
        self.pag3 = _lateral(config, context3, detail3, config.pag_widths[0])
        # As in the authors' code, a stage's first block ends in a ReLU even if it is the only one.
        self.detail4 = stage(detail3, config.detail4, relu=len(config.detail4) == 1)
        self.pag4 = _lateral(config, context4, detail4, config.pag_widths[1])
        self.detail5 = ResidualBlock(detail4, config.detail5, relu=False)

        self.boundary_add3 = Addition(context3, boundary3, 3)
        self.boundary4 = ResidualBlock(boundary3, config.boundary4, relu=False)
        self.boundary_add4 = Addition(context4, boundary4, 3)
        self.boundary5 = ResidualBlock(boundary4, config.boundary5, relu=False)

        bag = {"light-bag": LightBag, "bag": Bag}.get(config.fusion)
        self.bag: nn.Module = bag(detail5, config.fusion_width) if bag else Sum()
        self.head = Head(config.fusion_width if bag else detail5, config.head_width, classes)
        self.detail_head = Head(detail3, config.detail_head_width, classes) if auxiliary else None
        self.boundary_head = Head(boundary4, config.boundary_head_width, 1) if auxiliary else None
        initialise(self)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self._trunk(x)[0])

    def forward_heads(self, x: Tensor) -> Heads:
        """Return the main logits with those of the auxiliary heads."""
        main, _, (detail,), boundary = self.forward_training(x)
        assert boundary is not None
        return Heads(detail, main, boundary)

    def forward_training(self, x: Tensor) -> Outputs:
        if self.detail_head is None or self.boundary_head is None:
            raise ValueError("this network has no auxiliary heads")
        features, detail3, boundary4 = self._trunk(x)
        detail, boundary = self.detail_head(detail3), self.boundary_head(boundary4)
        return Outputs(self.head(features), features, (detail,), boundary)

    def stages(self) -> list[list[str]]:
        others = [f"detail3.{index}" for index in range(len(self.detail3))]
        stages = [paths for paths in super().stages() if paths != others]
        if isinstance(self.fork.detail, ResidualBlock):  # the first block of detail3
            stages.append(["fork.detail", *others])
        return stages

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


def _lateral(config: PIDNetConfig, context: int, detail: int, embedding: int) -> nn.Module:
    if config.lateral == "pag":
        return Pag(context, detail, embedding)
    return Addition(context, detail) if config.lateral == "add" else NoLateral()
