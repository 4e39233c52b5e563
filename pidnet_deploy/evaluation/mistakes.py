"""Where an engine's masks differ from the labels: which classes it confuses, and its boundaries."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pidnet_deploy.evaluation.comparison import Prediction
from pidnet_deploy.evaluation.confusion import Confusion, class_totals
from pidnet_deploy.evaluation.examples import EvalImage

_BAND = 0.02  # of the image's diagonal, as Cheng et al. (2021) define boundary IoU


class ClassScores(Struct, frozen=True):
    """In percent. Each is None where its class is never predicted, or never labelled."""

    precision: float | None
    recall: float | None
    boundary_iou: float | None


class Mistakes(Struct, frozen=True):
    """The engine against the labels."""

    classes: dict[str, ClassScores]
    boundary_miou: float
    confusion: list[list[int]]  # pixels, by labelled class (rows) and predicted class (columns)


class BoundaryCounts:
    """Counts the pixels near each class's outline: those of the labels, the engine and both."""

    def __init__(self, classes: int) -> None:
        self._counts = np.zeros((3, classes), np.int64)

    def add(self, example: EvalImage, engine: Prediction, baseline: Prediction) -> None:
        """Count one image, without its void pixels."""
        if (labels := example.labels) is None:
            return
        width = max(round(_BAND * math.hypot(*labels.shape)), 1)
        ours, theirs = (near_outline(ids, width) & (labels >= 0) for ids in (engine.mask, labels))
        both = ours & theirs & (engine.mask == labels)
        for row, ids, chosen in ((0, labels, both), (1, labels, theirs), (2, engine.mask, ours)):
            self._counts[row] += np.bincount(ids[chosen], minlength=self._counts.shape[1])

    def mistakes(self, confusion: Confusion, names: Sequence[str]) -> Mistakes | None:
        """Return all the figures, if any pixel had a label."""
        if not confusion.counts.any():
            return None
        correct, labelled, predicted = class_totals(confusion.counts).tolist()
        both, theirs, ours = self._counts.tolist()
        classes = {
            name: ClassScores(
                _percent(correct[n], predicted[n]),
                _percent(correct[n], labelled[n]),
                _percent(both[n], theirs[n] + ours[n] - both[n]) if labelled[n] else None,
            )
            for n, name in enumerate(names)
        }
        scores = [each.boundary_iou for each in classes.values() if each.boundary_iou is not None]
        return Mistakes(classes, sum(scores) / len(scores), confusion.counts.tolist())


def near_outline(ids: NDArray[Any], width: int) -> NDArray[np.bool_]:
    """Mark the pixels within `width` rows and columns of another class, or of the edge."""
    near, side = np.ones(ids.shape, bool), 2 * width + 1
    if min(ids.shape) >= side:
        least, most = (_window(ids, side, reduce) for reduce in (np.minimum, np.maximum))
        near[width:-width, width:-width] = least != most
    return near


def _window(values: NDArray[Any], side: int, reduce: np.ufunc) -> NDArray[Any]:
    """Reduce every square of this side, by doubling the length that each value stands for."""
    for _ in range(2):
        covered = 1
        while step := min(covered, side - covered):
            values, covered = reduce(values[step:], values[:-step]), covered + step
        values = values.T
    return values


def _percent(part: int, whole: int) -> float | None:
    return 100 * part / whole if whole else None
