"""The building blocks: conv units and ResNet's residual blocks."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.models.config import Block


def upsample(x: Tensor, like: Tensor) -> Tensor:
    """Resize to the size of `like`. Unlike a scale factor, that works for every image size."""
    return functional.interpolate(x, like.shape[2:], mode="bilinear", align_corners=False)


class ConvBn(nn.Module):
    """Conv and BN, then an optional residual and ReLU."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        *,
        relu: bool = False,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=bias)
        self.bn: nn.Module = nn.BatchNorm2d(outputs)
        self.relu = relu

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.bn(self.conv(x))
        if residual is not None:
            x = x + residual
        return x.relu_() if self.relu else x


class BnReluConv(nn.Module):
    """A pre-activation unit: BN, ReLU and then a conv."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, *, groups: int = 1, bias: bool = False
    ) -> None:
        super().__init__()
        self.bn: nn.Module = nn.BatchNorm2d(inputs)
        self.conv = nn.Conv2d(inputs, outputs, kernel, 1, kernel // 2, groups=groups, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.bn(x).relu_())


def _shortcut(inputs: int, block: Block, stride: int) -> nn.Module:
    if block.shortcut == "conv":
        return ConvBn(inputs, block.width, 1, stride)
    if (inputs, stride) != (block.width, 1):
        raise PidnetError(
            f"a block from {inputs} to {block.width} channels with stride {stride} cannot have an"
            " identity shortcut"
        )
    return nn.Identity()


class BasicBlock(nn.Module):
    """Two 3x3 convs around a shortcut."""

    def __init__(self, inputs: int, block: Block, stride: int, relu: bool) -> None:
        super().__init__()
        self.conv1 = ConvBn(inputs, block.inner[0], 3, stride, relu=True)
        self.conv2 = ConvBn(block.inner[0], block.width, 3, relu=relu)
        self.shortcut = _shortcut(inputs, block, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x), self.shortcut(x))


class Bottleneck(nn.Module):
    """1x1, 3x3 and 1x1 convs around a shortcut."""

    def __init__(self, inputs: int, block: Block, stride: int, relu: bool) -> None:
        super().__init__()
        self.conv1 = ConvBn(inputs, block.inner[0], 1, relu=True)
        self.conv2 = ConvBn(block.inner[0], block.inner[1], 3, stride, relu=True)
        self.conv3 = ConvBn(block.inner[1], block.width, 1, relu=relu)
        self.shortcut = _shortcut(inputs, block, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv3(self.conv2(self.conv1(x)), self.shortcut(x))


def residual_block(inputs: int, block: Block, stride: int = 1, *, relu: bool) -> nn.Module:
    """Build a basic block or a bottleneck. `relu` says whether it ends in a ReLU."""
    return (BasicBlock if len(block.inner) == 1 else Bottleneck)(inputs, block, stride, relu)


def stage(inputs: int, blocks: Sequence[Block], stride: int = 1, *, relu: bool) -> nn.Sequential:
    """Chain blocks. Unless `relu` is set, a bottleneck and the last block end with no ReLU."""
    layers = nn.Sequential()
    for index, block in enumerate(blocks):
        inner_basic = len(block.inner) == 1 and index < len(blocks) - 1
        layers.append(residual_block(inputs, block, stride, relu=relu or inner_basic))
        inputs, stride = block.width, 1
    return layers


class Head(nn.Module):
    """A 3x3 and a 1x1 pre-activation unit, from features to logits."""

    def __init__(self, inputs: int, inner: int, outputs: int) -> None:
        super().__init__()
        self.hidden = BnReluConv(inputs, inner, 3)
        self.scores = BnReluConv(inner, outputs, 1, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(self.hidden(x))
