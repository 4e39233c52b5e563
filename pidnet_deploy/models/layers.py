"""The building blocks: conv units and ResNet's residual blocks."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.models.config import Block


def upsample(x: Tensor, like: Tensor) -> Tensor:
    """Resize to the size of `like`. Unlike a scale factor, that works for every image size."""
    return functional.interpolate(x, like.shape[2:], mode="bilinear", align_corners=False)


def initialise(network: nn.Module) -> None:
    """Draw every conv's weights by Kaiming's rule."""
    for module in network.modules():
        # On the meta device, where checkpoints are loaded, this would import torch's compiler.
        if isinstance(module, nn.Conv2d) and not module.weight.is_meta:
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")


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


class ResidualBlock(nn.Module):
    """Two 3x3 convs, or a bottleneck's 1x1, 3x3 and 1x1, around a shortcut."""

    def __init__(self, inputs: int, block: Block, stride: int = 1, *, relu: bool) -> None:
        super().__init__()
        first, last = block.inner[0], block.inner[-1]
        self.bottleneck = len(block.inner) == 2
        if self.bottleneck:
            self.conv1 = ConvBn(inputs, first, 1, relu=True)
            self.conv2 = ConvBn(first, last, 3, stride, relu=True)
            self.conv3 = ConvBn(last, block.width, 1, relu=relu)
        else:
            self.conv1 = ConvBn(inputs, first, 3, stride, relu=True)
            self.conv2 = ConvBn(first, block.width, 3, relu=relu)
        self.shortcut: nn.Module = nn.Identity()
        if block.shortcut == "conv":
            self.shortcut = ConvBn(inputs, block.width, 1, stride)
        elif (inputs, stride) != (block.width, 1):
            raise PidnetError("a block that changes the width or the size needs a conv shortcut")

    def forward(self, x: Tensor) -> Tensor:
        if self.bottleneck:
            return self.conv3(self.conv2(self.conv1(x)), self.shortcut(x))
        return self.conv2(self.conv1(x), self.shortcut(x))


def stage(inputs: int, blocks: Sequence[Block], stride: int = 1, *, relu: bool) -> nn.Sequential:
    """Chain blocks. Unless `relu` is set, a bottleneck and the last block end with no ReLU."""
    layers = nn.Sequential()
    for index, block in enumerate(blocks):
        with_relu = relu or (len(block.inner) == 1 and index < len(blocks) - 1)
        layers.append(ResidualBlock(inputs, block, stride, relu=with_relu))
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
