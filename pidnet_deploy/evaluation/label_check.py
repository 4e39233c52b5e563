"""Refusing labels that do not fit the model: on those, a wrong engine scores like a right one."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.classes import CAMVID, CAMVID_AUTHORS, canonical
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.evaluation.confusion import Confusion

_NEAR_CHANCE = 0.05  # of the way from chance to a perfect score
_ONE_CLASS_ACCURACY = 99
_MAX_NAMED = 3


class LabelsDoNotFitError(PidnetError):
    """The baseline itself scores near chance on the labels."""


def check_labels(confusion: Confusion, names: Sequence[str], model_name: str) -> None:
    """Refuse labels on which a model scores little better than chance."""
    check_class_order(confusion, names, model_name)
    if (score := confusion.miou()) is None:
        return
    labelled, predicted = (confusion.counts.sum(axis) / confusion.counts.sum() for axis in (1, 0))
    accuracy = confusion.pixel_accuracy() or 0
    if np.count_nonzero(labelled) == 1:  # a model that gives that class everywhere would be perfect
        if accuracy < _ONE_CLASS_ACCURACY:
            only = names[int(labelled.argmax())]
            raise LabelsDoNotFitError(
                f"the labels do not fit the model: they hold only {only}, so an"
                f" engine that gave that class everywhere would beat {model_name}, which has"
                f" {accuracy:.1f}% of their pixels right. Check that the masks were not exported"
                " empty, and that they label the other classes too"
            )
        return
    # Chance is a model that predicts the same amount of each class, in random places.
    correct = labelled * predicted
    chance = 100 * (correct / (labelled + predicted - correct).clip(1e-12))[labelled > 0].mean()
    chance_accuracy = 100 * correct.sum()
    if _near_chance(score, chance) or _near_chance(accuracy, chance_accuracy):
        top, top_label = int(predicted.argmax()), int(labelled.argmax())
        raise LabelsDoNotFitError(
            f"the labels do not fit the model: {model_name} itself scores {score:.1f} mIoU with"
            f" {accuracy:.0f}% of pixels right, and chance scores {chance:.1f} with"
            f" {chance_accuracy:.0f}%. Its masks are {predicted[top]:.0%} {names[top]}, and the"
            f" labels {labelled[top_label]:.0%} {names[top_label]}. Check that the masks' ids or"
            " colours follow the model's classes (--classes), that each mask belongs to its image,"
            " and that the weights were trained on such images at this size"
        )


def check_class_order(confusion: Confusion, names: Sequence[str], model_name: str) -> None:
    """Refuse labels that the model matches far better once its classes are renumbered."""
    if (score := confusion.miou()) is None or np.count_nonzero(confusion.counts.sum(1)) == 1:
        return
    keys = [canonical(name) for name in names]
    if {*keys} == {*CAMVID}:  # which has two orders in use
        for name, table in (("camvid", CAMVID), ("camvid-authors", CAMVID_AUTHORS)):
            other = confusion.miou(np.array([[*table].index(key) for key in keys])) or 0
            if _far_better(other, score):
                raise LabelsDoNotFitError(
                    f"the weights number CamVid's classes in another order than was assumed"
                    f" (mIoU {score:.1f}, against {other:.1f} in their own); pass --classes {name}"
                )
    order = _best_order(confusion)
    if _far_better(other := confusion.miou(order) or 0, score):
        gains = np.nan_to_num(confusion.iou(order) - confusion.iou())
        moved = [n for n in np.argsort(-gains)[:_MAX_NAMED] if gains[n] > 0]
        pairs = ", ".join(f"its {names[order[n]]} is labelled {names[n]}" for n in moved)
        raise LabelsDoNotFitError(
            f"the labels do not fit the model: {model_name} itself scores {score:.1f} mIoU, and"
            f" would score {other:.1f} with the classes in another order ({pairs}). Check that the"
            " masks' ids or colours follow the model's classes (--classes)"
        )


def _near_chance(score: float, chance: float) -> bool:
    return score < chance + _NEAR_CHANCE * (100 - chance)


def _far_better(other: float, score: float) -> bool:
    return other > 2 * score + 10


def _best_order(confusion: Confusion) -> NDArray[np.intp]:
    """Pair each labelled class with a predicted one, taking the highest IoU first."""
    counts = confusion.counts
    overlap = counts / (counts.sum(0) + counts.sum(1)[:, None] - counts).clip(1)
    order = np.zeros(len(counts), np.intp)
    for _ in order:
        label, prediction = np.unravel_index(overlap.argmax(), overlap.shape)
        order[label] = prediction
        overlap[label] = overlap[:, prediction] = -1
    return order
