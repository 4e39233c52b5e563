"""A 95% confidence interval for the mIoU drop, on images that may be frames of one video.

Its half-width is the larger of two estimates:

- A jackknife over blocks of neighbouring images, so that similar frames are left out together.
- A floor, for sets that are too small or too uniform to show how the drop varies. Where two masks
  differ, one gains on some pixels and loses on others, and on few images the two can cancel by
  luck. So the floor grows with the number of pixels that changed class, and shrinks with the number
  of distinct images.
"""

import math

import numpy as np

from pidnet_deploy.data.labels import Labels
from pidnet_deploy.evaluation.confusion import Counts, class_iou, class_totals, count_pixels

# Student's t for a two-sided 95% interval, by the number of blocks.
_STUDENT = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}
_FLOOR = 0.28  # of the changed share, for one image; benchmarks/gate.py measures the coverage
_UNRELATED_MIOU = 50  # between the labels of two images that have nothing to do with each other


class DropInterval:
    """Collects labelled images in the data's order."""

    def __init__(self, classes: int) -> None:
        self.distinct_images = 0.0  # an image counts less the more it resembles the one before
        self._totals: list[Counts] = []  # of each image: the baseline's, then the engine's
        self._changed = np.zeros(classes, np.int64)
        self._previous: Labels | None = None

    def add(self, labels: Labels, baseline: Counts, engine: Counts, changed: Counts) -> None:
        """Add one image's two confusion matrices. `changed` is each class's gains plus losses."""
        if not baseline.any():
            return
        self._totals.append(np.stack([class_totals(baseline), class_totals(engine)]))
        self._changed += changed
        subsampled = labels[::4, ::4]
        self.distinct_images += self._novelty(subsampled)
        self._previous = subsampled

    def bounds(self) -> tuple[float, float]:
        """Return the interval's ends, in points of mIoU."""
        images = np.stack(self._totals)
        total = images.sum(0)
        margin = max(_jackknife(images), self._floor(total))
        drop, highest = _drop(total), float(np.nanmean(class_iou(total[0])))
        return max(drop - margin, highest - 100), min(drop + margin, highest)

    def _floor(self, total: Counts) -> float:
        correct, labelled, predicted = total[0]
        shares = (self._changed / np.maximum(labelled + predicted - correct, 1))[labelled > 0]
        return _FLOOR * 100 * float(shares.clip(max=1).mean()) / math.sqrt(self.distinct_images)

    def _novelty(self, labels: Labels) -> float:
        """Return 0 for a repeated frame, and up to 1 for an unrelated image."""
        if self._previous is None or self._previous.shape != labels.shape:
            return 1.0
        both = np.where(self._previous >= 0, labels, -1).astype(np.int16)
        counts = count_pixels(both, self._previous.clip(0), len(self._changed))
        if not counts.any():
            return 1.0
        overlap = float(np.nanmean(class_iou(class_totals(counts))))
        return min(((100 - overlap) / (100 - _UNRELATED_MIOU)) ** 2, 1.0)


def _drop(totals: Counts) -> float:
    return float(np.nanmean(class_iou(totals[0]) - class_iou(totals[1])))


def _jackknife(images: Counts) -> float:
    if len(images) < 2:
        return 0.0
    count = min(len(images), max(math.isqrt(len(images)), 4), max(_STUDENT))
    total = images.sum(0)
    drops = [_drop(total - block.sum(0)) for block in np.array_split(images, count)]
    return _STUDENT[count] * math.sqrt((count - 1) * float(np.var(drops)))
