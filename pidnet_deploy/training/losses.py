"""The paper's four losses (equations 5 and 6), and two optional ones.

The heads are scored at the labels' size. Neither semantic head's full-size scores are kept for the
backward pass, and OHEM selects its threshold without sorting.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pidnet_deploy.imaging.reference import taps
from pidnet_deploy.models.network import Heads
from pidnet_deploy.training.recipe import Losses

_HARD = -math.log(0.9)  # a pixel is hard if its class has less than this probability
_AT_BOUNDARY = math.log(0.8 / 0.2)
_RIDGE = 1e-3
_SCORES_AT_ONCE = {"cpu": 2**20, "cuda": 2**26}  # what stays in cache; what fills the GPU


class Terms(NamedTuple):
    """The losses, before their weights."""

    detail: Tensor
    boundary: Tensor
    main: Tensor
    boundary_aware: Tensor
    overlap: Tensor

    def total(self, weights: Losses) -> Tensor:
        """Return equation 6, with the overlap."""
        extras = weights.detail * self.detail + weights.boundary * self.boundary
        extras = extras + weights.overlap * self.overlap
        return extras + self.main + weights.boundary_aware * self.boundary_aware


def losses(
    heads: Heads, labels: Tensor, edges: Tensor, settings: Losses, class_weights: Tensor | None
) -> Terms:
    """Score the heads against NHW labels, in which void is negative, and NHW edge labels."""
    known, classes = labels >= 0, labels.clamp(min=0).long()
    weight = known.float() if class_weights is None else class_weights[classes] * known
    surprise = _Surprise.apply(heads.main.float(), classes)
    kept = settings.kept_of(len(labels)) if settings.ohem else None
    main = _mean_of_hard(surprise, weight, known, kept)

    detail = boundary = aware = overlap = main.new_zeros(())
    if settings.detail:
        detail = (_Surprise.apply(heads.detail.float(), classes) * weight).mean()
    if settings.boundary:
        down, across = _matrices(heads.boundary, labels)
        scores, edges = down @ (heads.boundary[:, 0].float() @ across.T), edges.float()
        share = edges.mean()
        balance = share + edges * (1 - 2 * share)
        boundary = functional.binary_cross_entropy_with_logits(scores, edges, balance)
        if settings.boundary_aware:
            aware = _mean_of_hard(surprise, weight, known & (scores > _AT_BOUNDARY), kept)
    if settings.overlap:
        overlap = _missing_overlap(heads.main.float(), labels)
    return Terms(detail, boundary, main, aware, overlap)


def unexplained(features: Tensor, targets: Tensor, known: Tensor) -> Tensor:
    """Return the share of a teacher's variance that no linear map of NCHW features explains.

    The best map is solved for in each batch, so distillation adds no layer to the network. At that
    optimum the loss does not vary with the map, which therefore needs no gradient.
    """
    ours, theirs = features.permute(0, 2, 3, 1)[known].float(), targets[known].float()
    ours, theirs = ours - ours.mean(0), theirs - theirs.mean(0)
    with torch.no_grad():
        gram = ours.T @ ours
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-6)
        best = torch.linalg.solve(gram, ours.T @ theirs)
    return (ours @ best - theirs).square().sum() / theirs.square().sum().clamp(min=1e-6)


def _missing_overlap(logits: Tensor, labels: Tensor) -> Tensor:
    """Return one less the mean soft IoU of the batch's classes, on every third row and column."""
    down, across = (matrix[1::3] for matrix in _matrices(logits, labels))
    labels = labels[:, None, 1::3, 1::3]
    shares = (down @ (logits.contiguous() @ across.T)).softmax(1) * (labels >= 0)
    truth = labels == torch.arange(logits.shape[1], device=labels.device)[:, None, None]
    both, area = (shares * truth).sum((0, 2, 3)), truth.sum((0, 2, 3))
    iou = both / (shares.sum((0, 2, 3)) + area - both).clamp(min=1)
    return ((1 - iou) * (area > 0)).sum() / area.count_nonzero().clamp(min=1)


def _mean_of_hard(surprise: Tensor, weight: Tensor, among: Tensor, kept: int | None) -> Tensor:
    """Average the hard pixels, or the `kept` hardest if that is more. With none, return 0."""
    chosen, values = among, surprise.detach()
    if kept is not None:
        chosen = among & (values > _HARD)
        if chosen.count_nonzero() <= kept and len(candidates := values[among]):
            rank = min(kept + 1, len(candidates))
            threshold = nth_largest(candidates, rank, on_gpu=candidates.is_cuda)
            chosen = among & (values > threshold.clamp(max=_HARD))
    return (surprise * (weight * chosen)).sum() / chosen.count_nonzero().clamp(min=1)


@lru_cache(maxsize=16)
def _matrix(source: int, target: int, device: torch.device) -> Tensor:
    first, second, share = taps(source, target, align_corners=True)
    matrix = np.eye(source, dtype=np.float32)
    return torch.tensor(matrix[first] + share[:, None] * (matrix[second] - matrix[first])).to(
        device
    )


def _matrices(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return upsampling as two matrices, whose gradient is far faster than `interpolate`'s."""
    height, width = (_matrix(logits.shape[n], labels.shape[n], logits.device) for n in (-2, -1))
    return height, width


def _upsampled(logits: Tensor, labels: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield the full-size scores, a few images at a time."""
    down, across = _matrices(logits, labels)
    count = max(_SCORES_AT_ONCE[logits.device.type] // (logits.shape[1] * labels[0].numel()), 1)
    for start in range(0, len(logits), count):
        images = slice(start, start + count)
        yield images, down @ (logits[images].contiguous() @ across.T)


class _Surprise(torch.autograd.Function):
    """Each pixel's cross-entropy, from logits at 1/8 size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, classes: Tensor) -> Tensor:
        ctx.save_for_backward(logits, classes)
        parts = [
            scores.log_softmax(1).gather(1, classes[images, None])[:, 0]
            for images, scores in _upsampled(logits, classes)
        ]
        return torch.cat(parts).neg_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        logits, classes = ctx.saved_tensors
        down, across = _matrices(logits, classes)
        parts = []
        for images, scores in _upsampled(logits, classes):
            factor = gradient[images, None]
            slopes = scores.softmax(1).mul_(factor).scatter_add_(1, classes[images, None], -factor)
            parts.append(down.T @ slopes @ across)
        return torch.cat(parts), None


def nth_largest(values: Tensor, rank: int, *, on_gpu: bool) -> Tensor:
    """Return the value of this rank, counted from 1.

    `kthvalue` is twice as fast on a CPU, but on a GPU it gives all the work to one thread block.
    """
    if on_gpu:
        return values.topk(rank, sorted=False).values.min()
    return values.kthvalue(len(values) + 1 - rank).values
