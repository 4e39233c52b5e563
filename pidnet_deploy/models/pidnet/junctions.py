"""The modules in which the branches meet (sections 3.2 and 3.4 of the paper)."""

from torch import Tensor, nn

from pidnet_deploy.models.boundary import blend
from pidnet_deploy.models.layers import ConvBn, upsample


def light_bag_inputs(detail: Tensor, context: Tensor, boundary: Tensor) -> tuple[Tensor, Tensor]:
    """Return the arguments of f_p and f_i in equation 11."""
    edge = boundary.sigmoid()
    return (1 - edge) * context + detail, edge * detail + context


def attend(detail: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Apply equations 7 and 8, and the ReLU that follows. `key` and `value` are smaller maps."""
    similarity = (query * upsample(key, detail)).sum(1, keepdim=True)
    return blend(detail, upsample(value, detail), similarity.sigmoid()).relu_()


class Pag(nn.Module):
    """Let context into the detail branch where the two look alike."""

    def __init__(self, context: int, detail: int, embedding: int) -> None:
        super().__init__()
        self.lateral = ConvBn(context, detail, 1)
        self.query = ConvBn(detail, embedding, 1)
        self.key = ConvBn(detail, embedding, 1)

    def forward(self, detail: Tensor, context: Tensor) -> Tensor:
        value = self.lateral(context)
        return attend(detail, self.query(detail), self.key(value), value)


class NoLateral(nn.Module):
    """Give the detail branch no context, in place of Pag."""

    def forward(self, detail: Tensor, context: Tensor) -> Tensor:
        return detail.relu()


class Sum(nn.Module):
    """Add the three branches, in place of Bag."""

    def forward(self, detail: Tensor, context: Tensor, boundary: Tensor) -> Tensor:
        return detail + boundary + upsample(context, detail)


class LightBag(nn.Module):
    """Bag with two 1x1 convs in place of the 3x3 (equation 11)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.detail = ConvBn(inputs, outputs, 1)
        self.context = ConvBn(inputs, outputs, 1)

    def forward(self, detail: Tensor, context: Tensor, boundary: Tensor) -> Tensor:
        detail, context = light_bag_inputs(detail, upsample(context, detail), boundary)
        return self.detail(detail, self.context(context))
