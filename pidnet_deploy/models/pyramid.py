"""Pyramid pooling at the end of the context branch (section 3.3 of the paper)."""

import torch
from torch import Tensor, nn

from pidnet_deploy.models.layers import BnReluConv, upsample

WINDOWS = ((5, 2), (9, 4), (17, 8))  # size and stride; the last path pools the whole map


class Pyramid(nn.Module):
    """What PAPPM and DAPPM share: the pooled paths, the compression and the shortcut."""

    def __init__(self, inputs: int, inner: int, outputs: int, widest_pool: bool) -> None:
        super().__init__()
        windows = [nn.AvgPool2d(size, stride, size // 2) for size, stride in WINDOWS]
        self.pools = nn.ModuleList(
            [*(windows if widest_pool else windows[:-1]), nn.AdaptiveAvgPool2d(1)]
        )
        self.base = BnReluConv(inputs, inner, 1)
        self.scales = nn.ModuleList(BnReluConv(inputs, inner, 1) for _ in self.pools)
        self.compress = BnReluConv(inner * (len(self.pools) + 1), outputs, 1)
        self.shortcut = BnReluConv(inputs, outputs, 1)

    def refine(self, base: Tensor, scales: list[Tensor]) -> list[Tensor]:
        """Combine the unpooled path with the pooled ones."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        base = self.base(x)
        paths = zip(self.pools, self.scales, strict=True)
        scales = [upsample(unit(pool(x)), x) for pool, unit in paths]
        return self.compress(torch.cat([base, *self.refine(base, scales)], 1)) + self.shortcut(x)


class Pappm(Pyramid):
    """Refine all the scales at once, in one grouped conv."""

    def __init__(self, inputs: int, inner: int, outputs: int, widest_pool: bool) -> None:
        super().__init__(inputs, inner, outputs, widest_pool)
        paths = len(self.pools)
        self.mix = BnReluConv(inner * paths, inner * paths, 3, groups=paths)

    def refine(self, base: Tensor, scales: list[Tensor]) -> list[Tensor]:
        return [self.mix(torch.cat([scale + base for scale in scales], 1))]


class Dappm(Pyramid):
    """Refine each scale on top of the one before."""

    def __init__(self, inputs: int, inner: int, outputs: int, widest_pool: bool) -> None:
        super().__init__(inputs, inner, outputs, widest_pool)
        self.mix = nn.ModuleList(BnReluConv(inner, inner, 3) for _ in self.pools)

    def refine(self, base: Tensor, scales: list[Tensor]) -> list[Tensor]:
        results = [base]
        for unit, scale in zip(self.mix, scales, strict=True):
            results.append(unit(scale + results[-1]))
        return results[1:]
