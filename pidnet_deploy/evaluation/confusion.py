"""Confusion matrices, and the IoU and accuracy that follow from them."""

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.data.labels import Labels
from pidnet_deploy.imaging.images import Mask

Counts = NDArray[np.int64]


def count_pixels(labels: Labels, mask: Mask | Labels, classes: int) -> Counts:
    """Return one image's confusion matrix, without its void pixels."""
    pairs = (labels.astype(np.int32) + 1) * classes + mask  # void falls in a row of its own
    counts = np.bincount(pairs.ravel(), minlength=(classes + 1) * classes)
    return counts.reshape(classes + 1, classes)[1:]


def class_totals(counts: Counts) -> Counts:
    """Return each class's correct, labelled and predicted pixels, from a confusion matrix."""
    return np.stack([counts.diagonal(), counts.sum(1), counts.sum(0)])


def class_iou(totals: Counts) -> NDArray[np.float64]:
    """Return each class's IoU in percent from `class_totals`, or NaN for one that the labels lack.

    The labels alone decide which classes count, so two models are averaged over the same ones.
    """
    correct, labelled, predicted = totals
    union = np.maximum(labelled + predicted - correct, 1)
    return np.where(labelled > 0, 100 * correct / union, np.nan)


class Confusion:
    """Pixel counts over a whole set, by true class (rows) and predicted class (columns)."""

    def __init__(self, classes: int) -> None:
        self.counts = np.zeros((classes, classes), np.int64)

    def add(self, labels: Labels, mask: Mask) -> Counts:
        """Count one image, and return its own matrix."""
        counts = count_pixels(labels, mask, len(self.counts))
        self.counts += counts
        return counts

    def iou(self, order: NDArray[np.intp] | None = None) -> NDArray[np.float64]:
        """Return each class's IoU. With `order`, prediction `order[n]` stands for class n."""
        return class_iou(class_totals(self.counts if order is None else self.counts[:, order]))

    def miou(self, order: NDArray[np.intp] | None = None) -> float | None:
        """Return the mean IoU in percent, or None if no pixel had a label."""
        return float(np.nanmean(self.iou(order))) if self.counts.any() else None

    def pixel_accuracy(self) -> float | None:
        """Return the percentage of labelled pixels that are correct."""
        return float(100 * self.counts.trace() / self.counts.sum()) if self.counts.any() else None
