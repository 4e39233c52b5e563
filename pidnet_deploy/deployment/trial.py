"""Measuring candidates on the images of the choice, all against one baseline."""

import itertools
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.evaluation.baselines import Baseline, predict
from pidnet_deploy.evaluation.cases import Cases
from pidnet_deploy.evaluation.comparison import Comparator, Comparison, Prediction
from pidnet_deploy.evaluation.label_check import check_labels
from pidnet_deploy.evaluation.timing import Latency, measure
from pidnet_deploy.imaging.reference import Logits
from pidnet_deploy.runtime.segmenter import Segmenter


class Trial:
    """One model is open at a time, as a small device needs, and the baseline predicts only once."""

    def __init__(self, cases: Cases, open_baseline: Callable[[], Baseline], seconds: float) -> None:
        self._cases, self._open_baseline, self._seconds = cases, open_baseline, seconds
        self._baseline_size: Size | None = None

    def baseline_comparison(self) -> Comparison:
        """Score the baseline itself."""
        return self._baseline_alone.result()

    def check_labels(self, who: str) -> None:
        """Refuse labels that do not fit the baseline, which `who` names."""
        check_labels(self._baseline_alone.baseline, self._cases.names, who)

    def compare(self, get_engine: Callable[[], Segmenter]) -> Comparison:
        """Compare an engine with the baseline, which has finished before the engine is opened."""
        expected, engine = self._expected(), get_engine()
        comparator = Comparator(self._cases.names, engine.size, engine.card.output_stride)
        for case, theirs in zip(self._cases, expected, strict=True):
            if engine.size != self._baseline_size:
                theirs = Prediction(theirs.mask)
            comparator.add(predict(engine, case), theirs, case.labels)
        return comparator.result()

    def time(self, get_engine: Callable[[], Segmenter]) -> Latency:
        """Time an engine, or the baseline."""
        turns, engine = itertools.cycle(self._cases.timed), get_engine()
        return measure({"": lambda: engine.predict(next(turns))}, self._seconds)[""]

    @cached_property
    def _baseline_alone(self) -> Comparator:
        expected = self._expected()
        comparator = Comparator(
            self._cases.names, self._baseline_size, self._cases.card.output_stride
        )
        for case, theirs in zip(self._cases, expected, strict=True):
            comparator.add(Prediction(theirs.mask), theirs, case.labels)
        return comparator

    def _expected(self) -> Iterator[Prediction]:
        return (
            Prediction(np.frombuffer(zlib.decompress(mask), np.uint8).reshape(size), logits)
            for mask, size, logits in self._compressed
        )

    @cached_property
    def _compressed(self) -> list[tuple[bytes, Size, Logits | None]]:
        baseline = self._open_baseline()
        with baseline.segmenter:
            self._baseline_size = baseline.segmenter.size
            return [
                (zlib.compress(mask.tobytes(), 1), mask.shape, logits)
                for mask, logits in map(baseline.predict, self._cases)
            ]
