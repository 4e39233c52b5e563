"""Accuracy against labels, and the gate that an engine must pass."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pidnet_deploy.card import Precision
from pidnet_deploy.data.labels import Labels
from pidnet_deploy.images import Mask


class Confusion:
    """Pixel counts over a whole set, by true class (rows) and predicted class (columns)."""

    def __init__(self, classes: int) -> None:
        self.counts = np.zeros((classes, classes), np.int64)

    def add(self, labels: Labels, mask: Mask) -> None:
        """Count one image, leaving void pixels out."""
        classes = len(self.counts)
        cells = (labels.astype(np.int32) + 1) * classes + mask  # void falls in a row of its own
        counts = np.bincount(cells.ravel(), minlength=(classes + 1) * classes)
        self.counts += counts.reshape(classes + 1, classes)[1:]

    def iou(self, order: Sequence[int] | None = None) -> NDArray[np.float64]:
        """Return each class's IoU in percent, or NaN for one neither present nor predicted.

        With `order`, prediction `order[n]` stands for class n.
        """
        counts = self.counts if order is None else self.counts[:, order]
        hits = counts.diagonal()
        union = counts.sum(0) + counts.sum(1) - hits
        return np.where(union > 0, 100 * hits / np.maximum(union, 1), np.nan)

    def miou(self, order: Sequence[int] | None = None) -> float | None:
        """Return the mean IoU in percent, or None if no pixel had a label."""
        return float(np.nanmean(self.iou(order))) if self.counts.any() else None

    def pixel_accuracy(self) -> float | None:
        """Return the percentage of labelled pixels that are right."""
        return float(100 * self.counts.trace() / self.counts.sum()) if self.counts.any() else None


class Gate(Struct, frozen=True):
    """How far an engine may stray from PyTorch FP32."""

    min_agreement: float  # the share of pixels, from 0 to 1
    max_miou_drop: float  # in points

    def describe(self, labelled: bool) -> str:
        """Say what is asked of an engine."""
        agreement = f"at least {self.min_agreement:.2%} of pixels agree"
        drop = f"mIoU drops by at most {self.max_miou_drop:g}"
        if not labelled:
            return agreement
        return f"{agreement}, and {drop}" if self.min_agreement else drop

    def failures(self, agreement: float, drop: float | None) -> list[str]:
        """Say what is outside the gate."""
        found = []
        if not agreement >= self.min_agreement:
            found.append(f"{agreement:.3%} of pixels agree, and {self.min_agreement:.2%} must")
        if drop is not None and not drop <= self.max_miou_drop:
            found.append(f"mIoU drops by {drop:.3f}, and may drop by {self.max_miou_drop:g}")
        return found


GATES: dict[Precision, Gate] = {  # from the finest precision to the coarsest
    "fp32": Gate(0.9999, 0.02),
    "fp16": Gate(0.995, 0.2),
    "bf16": Gate(0.995, 0.2),
    "int8": Gate(0.98, 0.5),
}
