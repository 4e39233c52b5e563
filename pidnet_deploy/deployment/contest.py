"""Ranking the candidates, and proving the winner on images that it has not met."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pidnet_deploy.card import Card, Size
from pidnet_deploy.deployment.ledger import Ledger
from pidnet_deploy.deployment.results import Candidate, Figures
from pidnet_deploy.deployment.roles import Roles, fingerprint
from pidnet_deploy.deployment.trial import Trial
from pidnet_deploy.errors import PidnetError, require
from pidnet_deploy.evaluation.bench import bench
from pidnet_deploy.evaluation.gallery import Difference, Gallery
from pidnet_deploy.evaluation.results import Report
from pidnet_deploy.files import PathLike, printable
from pidnet_deploy.metrics import Gate
from pidnet_deploy.segmenter import Segmenter

_log = logging.getLogger(__name__)


class Contest:
    """Every measurement goes through the ledger."""

    def __init__(
        self,
        weights: PathLike,
        card: Card,
        roles: Roles,
        ledger: Ledger,
        hashes: dict[str, str],
        threads: int | None,
        seconds: float,
        progress: bool,
    ) -> None:
        self._weights, self._card, self._roles = weights, card, roles
        self._ledger, self._hashes, self._seconds = ledger, hashes, seconds
        self._options: dict[str, Any] = {"threads": threads, "progress": progress}
        self._key = card, threads, seconds

    def measure(self, candidates: list[Candidate], sizes: Sequence[Size], device: str) -> Candidate:
        """Give each candidate its figures, and sort them. Return the baseline."""
        key = self._key, fingerprint(self._roles.choice), max(sizes)
        if device != "cpu" and not require("torch", "export").cuda.is_available():
            device = "cpu"
        baselines = []
        for size in sizes:
            found = Candidate(
                backend="torch", device=device, precision="fp32", size=size, status="baseline"
            )
            options = self._options | found.options()
            options["variant"] = self._card.variant
            opener = partial(Segmenter, self._weights, size=size, **options)
            trial = Trial(self._roles.choice, self._card, max(sizes), opener, self._seconds)
            found.figures = self._figures(found, key, trial.baseline)
            baselines.append((found.figures.miou or 0, size[0] * size[1], found, trial))
        # Sizes are weighed against the best of them, which is not always the largest.
        *_, baseline, trial = max(baselines, key=lambda entry: entry[:2])

        for candidate in candidates:
            if candidate.file and not candidate.note:
                opener = partial(Segmenter, candidate.file, **self._options, **candidate.options())
                own = key, baseline.size, self._hashes[candidate.file]
                try:
                    candidate.figures = self._figures(
                        candidate, own, partial(trial.measure, opener)
                    )
                except PidnetError as error:
                    candidate.status, candidate.note = "skipped", printable(str(error))
        candidates.sort(
            key=lambda c: (0, c.figures.latency_ms.p50) if c.figures else (1, c.status == "skipped")
        )
        return baseline

    def choose(
        self, candidates: list[Candidate], baseline: Candidate, budget: Gate
    ) -> tuple[Candidate | None, Report, list[Difference]]:
        """Take the fastest inside the budget. The final images can only reject it."""
        measured = [(c, c.figures) for c in candidates if c.figures]
        for candidate, figures in measured:
            candidate.note = _failures(budget, figures)
            candidate.status = "outside" if candidate.note else "inside"
        for candidate, _ in measured:
            if candidate.status != "inside":
                continue
            try:
                report, worst = self._prove(candidate, baseline, budget)
            except PidnetError as error:  # such as a GPU with no room for PyTorch too
                candidate.status, candidate.figures = "skipped", None
                candidate.note = printable(str(error))
                continue
            if report.passed:
                candidate.status = "chosen"
                return candidate, report, worst
            candidate.status = "outside"
            candidate.note = f"on the final images, {'; '.join(report.failures)}"
        if not (measured := [pair for pair in measured if pair[0].figures]):
            raise PidnetError(f"no engine can run here: {candidates[0].note}")
        nearest = min(measured, key=lambda pair: (pair[1].miou_drop or 0, -pair[1].agreement))[0]
        return None, *self._prove(nearest, baseline, budget)

    def _figures(
        self, candidate: Candidate, key: object, compute: Callable[[], Figures]
    ) -> Figures:
        def announced() -> Figures:
            _log.info("Measuring %s", candidate.describe())
            return compute()

        return self._ledger.value(Figures, (key, candidate.describe()), announced)

    def _prove(
        self, candidate: Candidate, baseline: Candidate, budget: Gate
    ) -> tuple[Report, list[Difference]]:
        def run() -> tuple[Report, list[Difference]]:
            _log.info("Scoring %s on the final images", candidate.describe())
            gallery = Gallery()
            report = bench(
                str(candidate.file),
                self._roles.score,
                weights=self._weights,
                baseline_size=baseline.size,
                seconds=2 * self._seconds,
                gallery=gallery,
                **self._options,
                **candidate.options(),
            )
            return report, gallery.worst

        own = candidate.file, self._hashes[str(candidate.file)], candidate.describe()
        key = self._key, fingerprint(self._roles.score), baseline.size, own
        report, worst = self._ledger.value(tuple[Report, list[Difference]], key, run)
        failures = _failures(budget, report)
        report.gate, report.passed = budget, not failures
        report.failures = [failures] if failures else []
        return report, worst


def _failures(budget: Gate, found: Figures | Report) -> str:
    # To the places that are shown, so that FP32's rounding does not break a budget of 0.
    drop = None if found.miou_drop is None else round(found.miou_drop, 2)
    return "; ".join(budget.failures(found.agreement, drop))
