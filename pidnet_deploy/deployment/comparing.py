"""Comparing an engine with two models in one pass: the baseline, and its own weights."""

from collections.abc import Sequence

import numpy as np

from pidnet_deploy.evaluation.comparison import (
    Comparator,
    Comparison,
    Observer,
    Prediction,
    Predictor,
)
from pidnet_deploy.evaluation.examples import EvalImage, EvalSet


class Renumbered:
    """A `Predictor` that gives other weights' masks in the engine's class ids, and no logits."""

    def __init__(self, other: Predictor, engine_ids: Sequence[int]) -> None:
        self.size, self._other, self._ids = other.size, other, np.array(engine_ids, np.uint8)

    def predict(self, example: EvalImage) -> Prediction:
        """Return the mask."""
        return Prediction(self._ids[self._other.predict(example).mask])


class FidelityCheck:
    """An `Observer` that compares an engine's masks and logits with those of its `own` weights."""

    def __init__(self, examples: EvalSet, own: Predictor, then: Observer | None = None) -> None:
        self._own, self._then = own, then
        self._comparator = Comparator(examples.names, own.size, examples.card.output_stride)

    def add(self, example: EvalImage, engine: Prediction, baseline: Prediction) -> None:
        """Count one image, and pass it on."""
        self._comparator.add(engine, self._own.predict(example))
        if self._then:
            self._then.add(example, engine, baseline)

    def result(self) -> Comparison:
        """Return the figures so far."""
        return self._comparator.result()
