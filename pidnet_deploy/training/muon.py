"""Muon (Jordan et al., 2024) for conv weights. torch's own takes only two-dimensional ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # five iterations move every singular value close to one
_ADAMW_RMS = 0.2  # updates are scaled to this, so that AdamW's rates and decay carry over
_PADDED_ROWS, _PADDED_COLUMNS = 128, 1280  # multiples of these


class Muon(torch.optim.Optimizer):
    """Momentum, with each layer's update made orthogonal."""

    def __init__(self, weights: Iterable[Tensor], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(weights, {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = group["params"]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
            momenta = [self.state[weight]["momentum"] for weight in weights]
            gradients = [weight.grad for weight in weights]
            torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
            nesterov = torch._foreach_lerp(gradients, momenta, _MOMENTUM)
            # Channels last, as the weights are stored, so that these are views.
            matrices = [each.permute(0, 2, 3, 1).flatten(1) for each in nesterov]
            updates = orthogonalise(matrices, self._dtype, padded=weights[0].is_cuda)
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            for weight, update in zip(weights, updates, strict=True):
                rate = group["lr"] * _ADAMW_RMS * max(update.shape) ** 0.5
                stored = weight.permute(0, 2, 3, 1)
                stored.add_(update.reshape(stored.shape), alpha=-rate)


def orthogonalise(matrices: Sequence[Tensor], dtype: torch.dtype, *, padded: bool) -> list[Tensor]:
    """Return matrices with the same singular vectors, and singular values of about one.

    Those of one shape are computed in one batch. With `padded`, zeros bring them to a few shapes,
    which changes no result. That suits a GPU, where launches cost more than the arithmetic.
    """
    wide = [matrix.T if len(matrix) > matrix.shape[1] else matrix for matrix in matrices]
    by_shape, results = defaultdict(list), dict[int, Tensor]()
    for index, matrix in enumerate(wide):
        rows, columns = matrix.shape
        if padded:
            rows, columns = rows + -rows % _PADDED_ROWS, columns + -columns % _PADDED_COLUMNS
        by_shape[rows, columns].append(index)
    for shape, indices in by_shape.items():
        batch = wide[0].new_zeros(len(indices), *shape, dtype=dtype)
        parts = [batch[n, : len(wide[i]), : wide[i].shape[1]] for n, i in enumerate(indices)]
        torch._foreach_copy_(parts, [wide[index] for index in indices])
        batch.copy_(_newton_schulz(batch))
        results.update(zip(indices, parts, strict=True))
    return [results[n] if wide[n] is x else results[n].T for n, x in enumerate(matrices)]


def _newton_schulz(batch: Tensor) -> Tensor:
    a, b, c = _NEWTON_SCHULZ
    batch = batch / batch.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    for _ in range(5):
        gram = batch @ batch.mT
        batch = torch.baddbmm(
            batch, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), batch, beta=a
        )
    return batch
