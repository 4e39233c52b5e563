"""Pyramid pooling at the end of the context branch (section 3.3 of the paper)."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.models.layers import BnReluConv, upsample

WINDOWS = ((5, 2), (9, 4), (17, 8))  # size and stride; the last path pools the whole map


class Pyramid(nn.Module):
    """PAPPM refines all the pooled paths in one grouped conv, and DAPPM one after another."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        base: int,
        widths: Sequence[int],
        kind: Literal["pappm", "dappm"],
        widest_pool: bool = True,
    ) -> None:
        """`base` is the width of the path with no pooling, and `widths` those of the others."""
        super().__init__()
        pools = [nn.AvgPool2d(size, stride, size // 2) for size, stride in WINDOWS]
        self.pools = nn.ModuleList([*pools, nn.AdaptiveAvgPool2d(1)])
        paths = list(widths)
        if not widest_pool:
            del self.pools[2], paths[2]
        # Each pooled path is added to the base in PAPPM, and to the path before it in DAPPM.
        scales = [base] * len(paths) if kind == "pappm" else [base, *paths[:-1]]
        self.base = BnReluConv(inputs, base, 1)
        self.scales = nn.ModuleList(BnReluConv(inputs, width, 1) for width in scales)
        self.compress = BnReluConv(base + sum(paths), outputs, 1)
        self.shortcut = BnReluConv(inputs, outputs, 1)
        self.mix: nn.Module
        if kind == "dappm":
            self.mix = nn.ModuleList(
                BnReluConv(a, b, 3) for a, b in zip(scales, paths, strict=True)
            )
        elif len(set(paths)) == 1:
            self.mix = BnReluConv(sum(scales), sum(paths), 3, groups=len(paths))
        else:
            raise PidnetError(f"PAPPM's paths must have one width, not {paths}")

    def refine(self, base: Tensor, scales: list[Tensor]) -> list[Tensor]:
        """Combine the unpooled path with the pooled ones."""
        if not isinstance(self.mix, nn.ModuleList):
            return [self.mix(torch.cat([scale + base for scale in scales], 1))]
        results = [base]
        for unit, scale in zip(self.mix, scales, strict=True):
            results.append(unit(scale + results[-1]))
        return results[1:]

    def forward(self, x: Tensor) -> Tensor:
        base = self.base(x)
        paths = zip(self.pools, self.scales, strict=True)
        scales = [upsample(unit(pool(x)), x) for pool, unit in paths]
        return self.compress(torch.cat([base, *self.refine(base, scales)], 1)) + self.shortcut(x)
