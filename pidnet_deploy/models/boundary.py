"""The paper's boundary branch (ADB) and Bag, and the two together for a two-branch network."""

from torch import Tensor, nn

from pidnet_deploy.models.config import BoundaryConfig
from pidnet_deploy.models.layers import BnReluConv, ConvBn, ResidualBlock, upsample


def blend(a: Tensor, b: Tensor, share: Tensor) -> Tensor:
    """Return (1 - share) a + share b."""
    return (1 - share) * a + share * b


class Addition(nn.Module):
    """Add context to a branch at 1/8 size."""

    def __init__(self, context: int, width: int, kernel: int = 1) -> None:
        super().__init__()
        self.lateral = ConvBn(context, width, kernel)

    def forward(self, branch: Tensor, context: Tensor) -> Tensor:
        return (upsample(self.lateral(context), branch) + branch).relu_()


class Bag(nn.Module):
    """Take detail at boundaries and context elsewhere (equation 10)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.mix = BnReluConv(inputs, outputs, 3)

    def forward(self, detail: Tensor, context: Tensor, boundary: Tensor) -> Tensor:
        return self.mix(blend(upsample(context, detail), detail, boundary.sigmoid()))


class AdbBag(nn.Module):
    """Merges a network's detail and context by a boundary branch like PIDNet's (table 1)."""

    def __init__(self, config: BoundaryConfig, trunk: int, context3: int, context4: int) -> None:
        super().__init__()
        third, fourth, fifth = config.blocks
        self.block3 = ResidualBlock(trunk, third, relu=False)
        self.add3 = Addition(context3, third.width, 3)
        self.block4 = ResidualBlock(third.width, fourth, relu=False)
        self.add4 = Addition(context4, fourth.width, 3)
        self.block5 = ResidualBlock(fourth.width, fifth, relu=False)
        self.bag = Bag(fifth.width, config.fusion_width)

    def forward(
        self, trunk: Tensor, context3: Tensor, context4: Tensor, detail: Tensor, context: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the merged features, and those from which boundaries are learned."""
        boundary = self.add4(self.block4(self.add3(self.block3(trunk), context3)), context4)
        return self.bag(detail, context, self.block5(boundary)), boundary
