"""Refusing labels that do not fit the model: on those, a wrong engine scores like a right one."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.classes import CAMVID, CAMVID_AUTHORS, canonical
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.evaluation.confusion import Confusion

_NEAR_CHANCE = 0.05  # of the way from chance to a perfect score
_ONE_CLASS_ACCURACY = 99
_MOST_NAMED = 3


class LabelsDoNotFitError(PidnetError):
    """The baseline itself scores next to nothing on the labels."""


def check_labels(scores: Confusion, names: Sequence[str], who: str) -> None:
    """Refuse labels on which a model, which `who` names, does little better than guessing."""
    check_class_order(scores, names, who)
    if (score := scores.miou()) is None:
        return
    labelled, predicted = (scores.counts.sum(axis) / scores.counts.sum() for axis in (1, 0))
    accuracy = scores.pixel_accuracy() or 0
    if np.count_nonzero(labelled) == 1:  # a model that gives that class everywhere would be perfect
        if accuracy < _ONE_CLASS_ACCURACY:
            raise LabelsDoNotFitError(
                f"the labels do not fit the model: they hold only {names[labelled.argmax()]}, so an"
                f" engine that gave that class everywhere would beat {who}, which has"
                f" {accuracy:.1f}% of their pixels right. Check that the masks were not exported"
                " empty, and that they label the other classes too"
            )
        return
    right = labelled * predicted  # by chance: with the same amount of each class, in random places
    chance = 100 * (right / (labelled + predicted - right).clip(1e-12))[labelled > 0].mean()
    chance_accuracy = 100 * right.sum()
    if _near(score, chance) or _near(accuracy, chance_accuracy):
        ours, theirs = int(predicted.argmax()), int(labelled.argmax())
        raise LabelsDoNotFitError(
            f"the labels do not fit the model: {who} itself scores {score:.1f} mIoU with"
            f" {accuracy:.0f}% of pixels right, and chance scores {chance:.1f} with"
            f" {chance_accuracy:.0f}%. Its masks are {predicted[ours]:.0%} {names[ours]}, and the"
            f" labels {labelled[theirs]:.0%} {names[theirs]}. Check that the masks' ids or colours"
            " follow the model's classes (--classes), that each mask belongs to its image, and"
            " that the weights were trained on such images at this size"
        )


def check_class_order(scores: Confusion, names: Sequence[str], who: str) -> None:
    """Refuse labels that the model matches far better once its classes are renumbered."""
    if (score := scores.miou()) is None or np.count_nonzero(scores.counts.sum(1)) == 1:
        return
    keys = [canonical(name) for name in names]
    if {*keys} == {*CAMVID}:  # which has two orders in use
        for name, table in (("camvid", CAMVID), ("camvid-authors", CAMVID_AUTHORS)):
            other = scores.miou(np.array([[*table].index(key) for key in keys])) or 0
            if _far_better(other, score):
                raise LabelsDoNotFitError(
                    f"the weights number CamVid's classes in another order than was assumed"
                    f" (mIoU {score:.1f}, against {other:.1f} in their own); pass --classes {name}"
                )
    order = _best_order(scores)
    if _far_better(other := scores.miou(order) or 0, score):
        gains = np.nan_to_num(scores.iou(order) - scores.iou())
        moved = [n for n in np.argsort(-gains)[:_MOST_NAMED] if gains[n] > 0]
        pairs = ", ".join(f"its {names[order[n]]} is labelled {names[n]}" for n in moved)
        raise LabelsDoNotFitError(
            f"the labels do not fit the model: {who} itself scores {score:.1f} mIoU, and would"
            f" score {other:.1f} with the classes in another order ({pairs}). Check that the masks'"
            " ids or colours follow the model's classes (--classes)"
        )


def _near(score: float, chance: float) -> bool:
    return score < chance + _NEAR_CHANCE * (100 - chance)


def _far_better(other: float, score: float) -> bool:
    return other > 2 * score + 10


def _best_order(scores: Confusion) -> NDArray[np.intp]:
    """Pair each labelled class with a predicted one, taking the highest IoU first."""
    counts = scores.counts
    overlap = counts / (counts.sum(0) + counts.sum(1)[:, None] - counts).clip(1)
    order = np.zeros(len(counts), np.intp)
    for _ in order:
        label, prediction = np.unravel_index(overlap.argmax(), overlap.shape)
        order[label] = prediction
        overlap[label] = overlap[:, prediction] = -1
    return order
