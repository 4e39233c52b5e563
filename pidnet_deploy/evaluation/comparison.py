"""Comparing an engine's masks and logits with a baseline's, and both with the labels.

A cell is one position in the logits, which are smaller than the mask by the output stride.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.core.errors import CheckError
from pidnet_deploy.core.progress import bar
from pidnet_deploy.data.labels import Labels
from pidnet_deploy.evaluation.confusion import Confusion, Counts, count_pixels
from pidnet_deploy.evaluation.examples import EvalImage, EvalSet
from pidnet_deploy.evaluation.interval import DropInterval
from pidnet_deploy.evaluation.label_check import check_class_order
from pidnet_deploy.imaging.images import Mask
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.reference import NOT_FINITE, Logits

_EARLY_CHECK = 8  # images, after which labels in another class order are refused
_MIN_SIDE = 4  # cells; a smaller map cannot show a shift
_MIN_EXPLAINED = 0.25  # the share of the squared error that a shift must explain


class Prediction(NamedTuple):
    """One model's output for one image."""

    mask: Mask
    logits: Logits | None = None  # they are compared where both models gave them


class Predictor(Protocol):
    """An engine or a baseline, whether it is running or was stored."""

    size: Size | None  # of the network's input; None is each image's own

    def predict(self, example: EvalImage) -> Prediction:
        """Return the mask in the engine's class ids, at the image's size."""


class Observer(Protocol):
    """Is shown both predictions for every image, to store or to draw them."""

    def add(self, example: EvalImage, engine: Prediction, baseline: Prediction) -> None:
        """Take one image."""


class ClassComparison(Struct, frozen=True):
    """One class's figures. Each is None where there were no logits, or no labels of this class."""

    baseline_pixels: int
    lost_pixels: int  # those of them that the engine gives to another class
    logit_error: float | None
    labelled_pixels: int
    iou: float | None
    baseline_iou: float | None


class Comparison(Struct, frozen=True, kw_only=True):
    """The figures that a gate checks. IoU is in percent, and its drops are in points."""

    images: int
    output_stride: int
    cell_pixels: float  # the mask's pixels for each cell
    agreement: float  # the share of all pixels, void ones included
    classes: dict[str, ClassComparison]
    logit_error: float | None = None  # the worst class's
    logit_shift: tuple[float, float] | None = None  # in cells: down, and to the right
    miou: float | None = None
    baseline_miou: float | None = None
    miou_drop: float | None = None
    miou_drop_interval: tuple[float, float] | None = None  # at 95% confidence
    distinct_images: float | None = None  # the effective sample size: similar frames count less


class LogitErrors:
    """Sums the differences between an engine's logits and its baseline's, over images.

    Adding one number to every class changes no mask, so each cell is measured from its median over
    the classes. Unlike the mean, that does not spread one class's error to the others.
    """

    def __init__(self, classes: int) -> None:
        self.images = 0
        self._error_squared, self._logit_squared = np.zeros(classes), np.zeros(classes)
        self._error_dot_slope, self._slope_squared = np.zeros(2), np.zeros(2)  # down, right

    def add(self, engine: Logits, baseline: Logits) -> None:
        """Count one image's (classes, height, width) logits."""
        expected, error = baseline.astype(np.float64), engine.astype(np.float64) - baseline
        expected -= np.median(expected, 0)
        error -= np.median(error, 0)
        self.images += 1
        self._error_squared += np.square(error).mean((1, 2))
        self._logit_squared += np.square(expected).mean((1, 2))
        for axis in (0, 1):
            if baseline.shape[1 + axis] >= _MIN_SIDE:
                slope = np.gradient(expected, axis=1 + axis)
                self._error_dot_slope[axis] += (error * slope).mean()
                self._slope_squared[axis] += np.square(slope).mean()

    def relative(self) -> NDArray[np.float64]:
        """Return each class's root-mean-square error, as a share of a typical class's logits."""
        return np.sqrt(self._error_squared / max(float(np.median(self._logit_squared)), 1e-12))

    def shift(self) -> tuple[float, float]:
        """Return how many cells the engine's logits are shifted down and to the right.

        A shifted map differs from the original by its slope times the shift, so this is the
        least-squares fit of the error to that slope. A fit that explains little is no shift.
        """
        # Maps that are flat to within rounding have no slope to fit.
        epsilon = 1e-6 * self._logit_squared.mean() + 1e-12
        fits = -self._error_dot_slope / (self._slope_squared + epsilon)
        if (fits**2 * self._slope_squared).sum() > _MIN_EXPLAINED * self._error_squared.mean():
            return float(fits[0]), float(fits[1])
        return 0.0, 0.0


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
        content = Placement.fit((differs.shape[0], differs.shape[1]), self._size).content
        self._cells += math.prod(-(-side // self._stride) for side in content)
        self._areas += self._count(baseline.mask.ravel())
        self._lost += self._count(baseline.mask[differs])
        if engine.logits is not None and baseline.logits is not None:
            if not (np.isfinite(engine.logits).all() and np.isfinite(baseline.logits).all()):
                raise CheckError(NOT_FINITE)
            self._logits.add(engine.logits, baseline.logits)
        if labels is not None:
            differs &= labels >= 0
            truth, before, after = labels[differs], baseline.mask[differs], engine.mask[differs]
            theirs, n = self.baseline.add(labels, baseline.mask), len(self._names)
            # Few pixels differ, so correcting the baseline's counts is quicker than counting again.
            ours = theirs - count_pixels(truth, before, n) + count_pixels(truth, after, n)
            self.engine.counts += ours
            self._interval.add(labels, theirs, ours, self._count(before) + self._count(after))

    def best_confusion(self) -> Confusion:
        """Return the counts of the model that scores better. Labels that fit either are valid."""
        return max(self.baseline, self.engine, key=lambda confusion: confusion.miou() or 0)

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
            output_stride=self._stride,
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


def compare(
    examples: EvalSet,
    engine: Predictor,
    baseline: Predictor,
    observers: Sequence[Observer] = (),
    check_order: str | None = None,
    progress: bool = False,
) -> Comparator:
    """Run both on every image. To score a baseline alone, pass it as the engine too.

    With `check_order`, the baseline's name for the error, labels in another class order are
    refused after the first few images.
    """
    comparator = Comparator(examples.names, engine.size, examples.card.output_stride)
    with_logits = engine is not baseline and engine.size == baseline.size
    for example in bar("Comparing", progress, examples, unit="image"):
        actual = engine.predict(example)
        expected = actual if baseline is engine else baseline.predict(example)
        for observer in observers:
            observer.add(example, actual, expected)
        comparator.add(actual if with_logits else Prediction(actual.mask), expected, example.labels)
        if check_order and comparator.images == _EARLY_CHECK:
            check_class_order(comparator.best_confusion(), examples.names, check_order)
    return comparator
