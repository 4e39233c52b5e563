"""The building blocks: conv units and ResNet's residual blocks."""

from torch import Tensor, nn
from torch.nn import functional


def upsample(x: Tensor, like: Tensor) -> Tensor:
    """Resize to a partner tensor's size, which works for every image size."""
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
    """The pre-activation unit of the pyramid, Bag and the heads."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, *, groups: int = 1, bias: bool = False
    ) -> None:
        super().__init__()
        self.bn: nn.Module = nn.BatchNorm2d(inputs)
        self.conv = nn.Conv2d(inputs, outputs, kernel, 1, kernel // 2, groups=groups, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.bn(x).relu_())


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Identity() if (inputs, stride) == (outputs, 1) else ConvBn(inputs, outputs, 1, stride)


class BasicBlock(nn.Module):
    """Two 3x3 convs around a shortcut."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1, *, relu: bool) -> None:
        super().__init__()
        self.conv1 = ConvBn(inputs, outputs, 3, stride, relu=True)
        self.conv2 = ConvBn(outputs, outputs, 3, relu=relu)
        self.shortcut = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x), self.shortcut(x))


class Bottleneck(nn.Module):
    """1x1, 3x3 and 1x1 convs at half the output's width, with no final ReLU."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        inner = outputs // 2
        self.conv1 = ConvBn(inputs, inner, 1, relu=True)
        self.conv2 = ConvBn(inner, inner, 3, stride, relu=True)
        self.conv3 = ConvBn(inner, outputs, 1)
        self.shortcut = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv3(self.conv2(self.conv1(x)), self.shortcut(x))


def stage(inputs: int, outputs: int, blocks: int, stride: int = 1, *, relu: bool) -> nn.Sequential:
    """Chain basic blocks. `relu` says whether the last one ends in a ReLU."""
    layers = nn.Sequential()
    for index in range(blocks):
        layers.append(BasicBlock(inputs, outputs, stride, relu=relu or index < blocks - 1))
        inputs, stride = outputs, 1
    return layers


class Head(nn.Module):
    """Features to scores."""

    def __init__(self, inputs: int, inner: int, outputs: int) -> None:
        super().__init__()
        self.hidden = BnReluConv(inputs, inner, 3)
        self.scores = BnReluConv(inner, outputs, 1, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(self.hidden(x))
