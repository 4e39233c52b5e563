"""An engine's masks and logits against a baseline's, and both against the labels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.core.errors import CheckError
from pidnet_deploy.data.labels import Labels
from pidnet_deploy.evaluation.confusion import Confusion, Counts, count_pixels
from pidnet_deploy.evaluation.interval import DropInterval
from pidnet_deploy.evaluation.logits import LogitErrors
from pidnet_deploy.imaging.images import Mask
from pidnet_deploy.imaging.reference import NOT_FINITE, Logits


class Prediction(NamedTuple):
    """What one model gave for one image."""

    mask: Mask
    logits: Logits | None = None  # they are compared where both models gave them


class ClassComparison(Struct, frozen=True):
    """One class. A figure is None where there were no logits, or no labels of this class."""

    baseline_pixels: int
    lost_pixels: int  # those of them that the engine gives to another class
    logit_error: float | None
    labelled_pixels: int
    iou: float | None
    baseline_iou: float | None


class Comparison(Struct, frozen=True, kw_only=True):
    """All that a gate judges. IoU is in percent, and its drops are in points."""

    images: int
    cell_pixels: float  # of a mask, for each cell of the logits
    agreement: float  # the share of all pixels, void ones included
    classes: dict[str, ClassComparison]
    logit_error: float | None = None  # the worst class's
    logit_shift: tuple[float, float] | None = None  # in cells: down, and to the right
    miou: float | None = None
    baseline_miou: float | None = None
    miou_drop: float | None = None
    miou_drop_interval: tuple[float, float] | None = None  # at 95% confidence
    distinct_images: float | None = None  # fewer than `images` where neighbours are alike


class Comparator:
    """Accumulates a comparison. `size` is the engine's, or None if it runs at each image's own."""

    def __init__(self, names: Sequence[str], size: Size | None, output_stride: int) -> None:
        self._names, self._size, self._stride = names, size, output_stride
        self.engine, self.baseline = Confusion(len(names)), Confusion(len(names))
        self.images = self._cells = 0
        self._areas, self._lost = np.zeros((2, len(names)), np.int64)
        self._logits, self._interval = LogitErrors(len(names)), DropInterval(len(names))

    def add(self, engine: Prediction, baseline: Prediction, labels: Labels | None = None) -> None:
        """Count one image. Neighbouring video frames must come in their order."""
        differs = engine.mask != baseline.mask
        self.images += 1
        self._cells += math.prod(-(-side // self._stride) for side in self._size or differs.shape)
        self._areas += self._count(baseline.mask.ravel())
        self._lost += self._count(baseline.mask[differs])
        if engine.logits is not None and baseline.logits is not None:
            if not (np.isfinite(engine.logits).all() and np.isfinite(baseline.logits).all()):
                raise CheckError(NOT_FINITE)
            self._logits.add(engine.logits, baseline.logits)
        if labels is not None:
            differs &= labels >= 0
            truth, before, after = labels[differs], baseline.mask[differs], engine.mask[differs]
            theirs, classes = self.baseline.add(labels, baseline.mask), len(self._names)
            # Few pixels differ, so correcting the baseline's counts is quicker than counting again.
            ours = (
                theirs - count_pixels(truth, before, classes) + count_pixels(truth, after, classes)
            )
            self.engine.counts += ours
            self._interval.add(labels, theirs, ours, self._count(before) + self._count(after))

    def best_scores(self) -> Confusion:
        """Return the better side's counts. Labels that fit either model are sound."""
        return max(self.baseline, self.engine, key=lambda scores: scores.miou() or 0)

    def result(self) -> Comparison:
        """Return the figures so far."""
        has_logits = self._logits.images > 0
        errors = self._logits.relative()
        ours, theirs = self.engine.iou(), self.baseline.iou()
        labelled = self.baseline.counts.sum(1)
        classes = {
            name: ClassComparison(
                baseline_pixels=int(self._areas[n]),
                lost_pixels=int(self._lost[n]),
                logit_error=float(errors[n]) if has_logits else None,
                labelled_pixels=int(labelled[n]),
                iou=float(ours[n]) if labelled[n] else None,
                baseline_iou=float(theirs[n]) if labelled[n] else None,
            )
            for n, name in enumerate(self._names)
        }
        miou, baseline_miou = self.engine.miou(), self.baseline.miou()
        drop = None if miou is None or baseline_miou is None else baseline_miou - miou
        return Comparison(
            images=self.images,
            cell_pixels=float(self._areas.sum() / self._cells),
            agreement=float(1 - self._lost.sum() / self._areas.sum()),
            classes=classes,
            logit_error=float(errors.max()) if has_logits else None,
            logit_shift=self._logits.shift() if has_logits else None,
            miou=miou,
            baseline_miou=baseline_miou,
            miou_drop=drop,
            miou_drop_interval=None if drop is None else self._interval.bounds(),
            distinct_images=None if drop is None else self._interval.distinct_images,
        )

    def _count(self, ids: Mask) -> Counts:
        return np.bincount(ids, minlength=len(self._names))
