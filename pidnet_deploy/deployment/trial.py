"""Measuring candidates on the images of the choice, all against one baseline."""

import itertools
import zlib
from collections.abc import Callable
from functools import cached_property

import numpy as np

from pidnet_deploy.card import Card, Size
from pidnet_deploy.data.layouts import Dataset
from pidnet_deploy.deployment.results import Figures
from pidnet_deploy.evaluation.parity import Parity
from pidnet_deploy.evaluation.timing import measure
from pidnet_deploy.segmenter import Segmenter


class Trial:
    """One engine is open at a time, as a small device needs, and PyTorch's masks are made once."""

    def __init__(
        self,
        data: Dataset | None,
        card: Card,
        size: Size,
        open_baseline: Callable[[], Segmenter],
        seconds: float,
    ) -> None:
        self._parity = lambda: Parity(data, card, size)
        self._open_baseline, self._seconds = open_baseline, seconds

    def baseline(self) -> Figures:
        """Measure PyTorch itself."""
        return self._reference[0]

    def measure(self, open_engine: Callable[[], Segmenter]) -> Figures:
        """Measure an engine."""
        return self._run(open_engine, self._reference[1])

    @cached_property
    def _reference(self) -> tuple[Figures, list[bytes]]:
        masks: list[bytes] = []
        return self._run(self._open_baseline, masks), masks

    def _run(self, open_engine: Callable[[], Segmenter], expected: list[bytes]) -> Figures:
        parity = self._parity()
        with open_engine() as engine:
            for index, case in enumerate(parity):
                mask = engine.predict(case.image).mask
                if index == len(expected):
                    expected.append(zlib.compress(mask.tobytes(), 1))
                theirs = np.frombuffer(zlib.decompress(expected[index]), np.uint8)
                parity.add(case, mask, theirs.reshape(mask.shape))
            turns = itertools.cycle(parity.timed)
            latency = measure({"": lambda: engine.predict(next(turns))}, self._seconds)[""]
        return Figures(latency, parity.agreement, parity.engine.miou(), parity.drop)
