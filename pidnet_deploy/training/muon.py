"""Muon (Jordan et al., 2024) for conv weights. torch's own takes only two-dimensional ones."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # five iterations move every singular value close to one
_ADAMW_RMS = 0.2  # updates are scaled to this, so that AdamW's rates and decay carry over


class Muon(torch.optim.Optimizer):
    """Momentum, with each layer's update made orthogonal."""

    def __init__(self, weights: Iterable[Tensor], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(weights, {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
                # Channels last, as the weights are stored, so that these are views.
                nesterov = weight.grad.lerp(momentum, _MOMENTUM).permute(0, 2, 3, 1)
                update = orthogonal(nesterov.flatten(1).to(self._dtype))
                rate = group["lr"] * _ADAMW_RMS * max(update.shape) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update.reshape(nesterov.shape).permute(0, 3, 1, 2), alpha=-rate)


def orthogonal(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and singular values of about one."""
    if len(matrix) > matrix.shape[1]:
        return orthogonal(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    matrix = matrix / matrix.norm().clamp(min=1e-20)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
