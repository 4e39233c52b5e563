"""The PIDNet paper's four losses (equations 5 and 6), soft IoU, and those of distillation.

The heads are scored at the labels' size. Their full-size class scores are not kept for the
backward pass. Online hard example mining (OHEM) selects its threshold without sorting.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pidnet_deploy.data.labels import VOID
from pidnet_deploy.imaging.reference import taps
from pidnet_deploy.models.network import Outputs
from pidnet_deploy.training.recipe import LossSettings

TEMPERATURE = 2  # of the softmax, in distillation
_HARD_LOSS = -math.log(0.9)  # a pixel is hard if its class has less than this probability
_BOUNDARY_THRESHOLD = 0.8  # a pixel is at a boundary above this probability
_RIDGE = 1e-3
_SCORES_AT_ONCE = {"cpu": 2**20, "cuda": 2**26}  # to fit a CPU's cache, or to fill a GPU


class LossTerms(NamedTuple):
    """The losses, before their weights."""

    auxiliary: Tensor  # summed over the auxiliary heads
    boundary: Tensor
    main: Tensor
    boundary_aware: Tensor
    overlap: Tensor

    def total(self, weights: LossSettings) -> Tensor:
        """Return equation 6, with the overlap."""
        extras = weights.detail * self.auxiliary + weights.boundary * self.boundary
        extras = extras + weights.overlap * self.overlap
        return extras + self.main + weights.boundary_aware * self.boundary_aware


def losses(
    outputs: Outputs,
    labels: Tensor,
    edges: Tensor,
    settings: LossSettings,
    class_weights: Tensor | None,
    align_corners: bool,
) -> LossTerms:
    """Score the heads against NHW labels, in which void is negative, and NHW edge labels.

    A term is 0 if its weight is 0, or if the network lacks its head. The boundary-aware term is
    also 0 if the boundary's weight is.
    """
    known, classes = labels >= 0, labels.clamp(min=0).long()
    weight = known.float() if class_weights is None else class_weights[classes] * known
    cross_entropy = UpsampledCrossEntropy.apply(outputs.main.float(), classes, align_corners)
    kept = settings.min_kept(len(labels)) if settings.ohem else None
    main = _ohem_mean(cross_entropy, weight, known, kept)

    auxiliary = boundary = aware = overlap = main.new_zeros(())
    for logits in outputs.auxiliary if settings.detail else ():
        per_pixel = UpsampledCrossEntropy.apply(logits.float(), classes, align_corners)
        auxiliary = auxiliary + (per_pixel * weight).mean()
    if settings.boundary and outputs.boundary is not None:
        up_rows, up_columns = _matrices(outputs.boundary, labels, align_corners)
        scores, edges = up_rows @ (outputs.boundary[:, 0].float() @ up_columns.T), edges.float()
        edge_share = edges.mean()
        balance = edge_share + edges * (1 - 2 * edge_share)  # each side gets the other's share
        boundary = functional.binary_cross_entropy_with_logits(scores, edges, balance)
        if settings.boundary_aware:
            threshold = settings.boundary_threshold or _BOUNDARY_THRESHOLD
            at_boundary = scores > math.log(threshold / (1 - threshold))
            aware = _ohem_mean(cross_entropy, weight, known & at_boundary, kept)
    if settings.overlap:
        overlap = soft_iou_loss(outputs.main.float(), labels, align_corners)
    return LossTerms(auxiliary, boundary, main, aware, overlap)


def feature_distillation_loss(features: Tensor, targets: Tensor, known: Tensor) -> Tensor:
    """Return the share of NHWC targets' variance that no projection of NCHW features explains.

    The best projection is solved for in each batch, so distillation adds no layer to the network.
    At that optimum its gradient is zero, and so is not computed.
    """
    student, teacher = features.permute(0, 2, 3, 1)[known].float(), targets[known].float()
    student, teacher = student - student.mean(0), teacher - teacher.mean(0)
    with torch.no_grad():
        gram = student.T @ student
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-6)
        best = torch.linalg.solve(gram, student.T @ teacher)
    return (student @ best - teacher).square().sum() / teacher.square().sum().clamp(min=1e-6)


def logit_distillation_loss(logits: Tensor, teacher: Tensor) -> Tensor:
    """Return the KL divergence from a teacher's NCHW logits, taken along two axes.

    One is over the classes at each pixel. The other is over the pixels of each class's map (Shu et
    al., 2021), in which a rare class counts as much as a common one.
    """
    total = logits.new_zeros(())
    for axis in (1, 2):
        ours, theirs = ((x.flatten(2) / TEMPERATURE).log_softmax(axis) for x in (logits, teacher))
        total = total + (theirs.exp() * (theirs - ours)).sum(axis).mean()
    return TEMPERATURE**2 * total


def sampled_label_loss(logits: Tensor, labels: Tensor, align_corners: bool) -> Tensor:
    """Return cross-entropy plus `soft_iou_loss`, both on every third row and column."""
    scores, sampled = _sampled(logits, labels, align_corners)
    total = functional.cross_entropy(scores, sampled.long(), ignore_index=VOID, reduction="sum")
    return total / (sampled != VOID).count_nonzero().clamp(min=1) + _soft_iou(scores, sampled)


def soft_iou_loss(logits: Tensor, labels: Tensor, align_corners: bool) -> Tensor:
    """Return 1 minus the mean soft IoU of the batch's classes, on every third row and column."""
    return _soft_iou(*_sampled(logits, labels, align_corners))


def _sampled(logits: Tensor, labels: Tensor, align_corners: bool) -> tuple[Tensor, Tensor]:
    up_rows, up_columns = (matrix[1::3] for matrix in _matrices(logits, labels, align_corners))
    return up_rows @ (logits.contiguous() @ up_columns.T), labels[:, 1::3, 1::3]


def _soft_iou(logits: Tensor, labels: Tensor) -> Tensor:
    labels = labels[:, None]
    probabilities = logits.softmax(1) * (labels >= 0)
    truth = labels == torch.arange(logits.shape[1], device=labels.device)[:, None, None]
    both, area = (probabilities * truth).sum((0, 2, 3)), truth.sum((0, 2, 3))
    iou = both / (probabilities.sum((0, 2, 3)) + area - both).clamp(min=1)
    return ((1 - iou) * (area > 0)).sum() / area.count_nonzero().clamp(min=1)


def _ohem_mean(cross_entropy: Tensor, weight: Tensor, among: Tensor, kept: int | None) -> Tensor:
    """Average the hard pixels, or the `kept` hardest if that is more, or all if `kept` is None."""
    chosen, values = among, cross_entropy.detach()
    if kept is not None:
        chosen = among & (values > _HARD_LOSS)
        if chosen.count_nonzero() <= kept and len(candidates := values[among]):
            rank = min(kept + 1, len(candidates))  # the first that is not kept
            threshold = nth_largest(candidates, rank, on_gpu=candidates.is_cuda)
            chosen = among & (values > threshold.clamp(max=_HARD_LOSS))
    return (cross_entropy * (weight * chosen)).sum() / chosen.count_nonzero().clamp(min=1)


@lru_cache(maxsize=16)
def _matrix(source: int, target: int, align_corners: bool, device: torch.device) -> Tensor:
    first, second, share = taps(source, target, align_corners=align_corners)
    identity = np.eye(source, dtype=np.float32)
    matrix = identity[first] + share[:, None] * (identity[second] - identity[first])
    return torch.tensor(matrix).to(device)


def _matrices(logits: Tensor, labels: Tensor, align_corners: bool) -> list[Tensor]:
    """Return upsampling as two matrices, whose gradient is far faster than `interpolate`'s."""
    sides = zip(logits.shape[-2:], labels.shape[-2:], strict=True)
    return [_matrix(source, target, align_corners, logits.device) for source, target in sides]


def _upsampled(
    logits: Tensor, up_rows: Tensor, up_columns: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Yield the full-size scores, a few images at a time."""
    per_image = logits.shape[1] * len(up_rows) * len(up_columns)
    count = max(_SCORES_AT_ONCE[logits.device.type] // per_image, 1)
    for start in range(0, len(logits), count):
        images = slice(start, start + count)
        yield images, up_rows @ (logits[images].contiguous() @ up_columns.T)


class UpsampledCrossEntropy(torch.autograd.Function):
    """Each pixel's cross-entropy, after bilinear upsampling of the logits to the labels' size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, classes: Tensor, align_corners: bool) -> Tensor:
        up_rows, up_columns = _matrices(logits, classes, align_corners)
        ctx.save_for_backward(logits, classes, up_rows, up_columns)
        parts = [
            scores.log_softmax(1).gather(1, classes[images, None])[:, 0]
            for images, scores in _upsampled(logits, up_rows, up_columns)
        ]
        return torch.cat(parts).neg_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, classes, up_rows, up_columns = ctx.saved_tensors
        parts = []
        for images, scores in _upsampled(logits, up_rows, up_columns):
            factor = gradient[images, None]
            slopes = scores.softmax(1).mul_(factor).scatter_add_(1, classes[images, None], -factor)
            parts.append(up_rows.T @ slopes @ up_columns)
        return torch.cat(parts), None, None


def nth_largest(values: Tensor, rank: int, *, on_gpu: bool) -> Tensor:
    """Return the value of this rank, counted from 1.

    `kthvalue` is twice as fast on a CPU, but on a GPU it gives all the work to one thread block.
    """
    if on_gpu:
        return values.topk(rank, sorted=False).values.min()
    return values.kthvalue(len(values) + 1 - rank).values
