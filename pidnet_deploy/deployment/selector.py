"""Ranking the candidates, and proving the winner on images that it has not met."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, TypeVar

from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Card, Size
from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.core.files import PathLike, printable
from pidnet_deploy.deployment.result_cache import ResultCache
from pidnet_deploy.deployment.results import Candidate, Figures
from pidnet_deploy.deployment.splits import DataSplits, fingerprint
from pidnet_deploy.deployment.trial import Trial
from pidnet_deploy.evaluation.baselines import Baseline, open_other, torch_device
from pidnet_deploy.evaluation.bench import bench
from pidnet_deploy.evaluation.budget import Budget
from pidnet_deploy.evaluation.cases import Cases
from pidnet_deploy.evaluation.comparison import Comparison
from pidnet_deploy.evaluation.gallery import Difference, Gallery
from pidnet_deploy.evaluation.gate import Gate
from pidnet_deploy.evaluation.label_check import LabelsDoNotFitError
from pidnet_deploy.evaluation.results import Report
from pidnet_deploy.evaluation.timing import Latency
from pidnet_deploy.models.named import locate
from pidnet_deploy.runtime.segmenter import Segmenter

Value = TypeVar("Value")
Proof = tuple[Report, list[Difference]]
_DECODED_BYTES = 2**27  # every candidate reads the same images
_log = logging.getLogger(__name__)


class Selector:
    """Every measurement goes through the ledger, which keeps none from a busy machine."""

    baseline: Candidate

    def __init__(
        self,
        weights: PathLike,
        against: PathLike | None,
        card: Card,
        roles: DataSplits,
        ledger: ResultCache,
        threads: int | None,
        seconds: float,
        progress: bool,
    ) -> None:
        self._weights, self._against, self._card, self._roles = weights, against, card, roles
        self._ledger, self._seconds = ledger, seconds
        self._options: dict[str, Any] = {"threads": threads, "progress": progress}
        other = None if against is None else locate(against, progress=progress).weights
        self._key = card, other, threads, seconds
        self._hashes: dict[str, str] = {}

    def measure_baseline(self, sizes: Sequence[Size], device: str, budget: Budget) -> None:
        """Score the baseline at each size, and keep the best. Refuse labels that do not fit it."""
        cases = Cases(self._roles.choice, self._card, max(sizes), _DECODED_BYTES)
        self._choice_key = self._key, fingerprint(self._roles.choice), max(sizes)
        scored = {}
        for size in sizes:
            opener = partial(self._open_baseline, size, device)
            trial = Trial(cases, opener, self._seconds)
            describe = partial(self._describe_baseline, size, device)
            found = self._ledger.value(Candidate, (self._key, size, device), describe)
            if found.size not in scored:
                comparison = self._measured(Comparison, found, "", trial.baseline_comparison)
                scored[found.size] = (comparison, found, trial, opener)
        # Sizes are weighed against the best of them, which is not always the largest.
        best = max(scored, key=lambda size: (_merit(scored[size][0]), size[0] * size[1]))
        comparison, self.baseline, self._trial, opener = scored[best]
        # With --against, it may be the other model that is poor; the final score checks both.
        if self._against is None and (budget.needs_labels or not self._card.weights.random):
            check = partial(_check_labels, self._trial, scored[max(scored)][2])
            self._ledger.value(type(None), (self._choice_key, best, "labels"), check)
        with _opened_on_demand(lambda: opener().segmenter) as model:
            latency = self._measured(Latency, self.baseline, "", partial(self._trial.time, model))
        self.baseline.figures = Figures.of(latency, comparison)

    def measure(self, candidates: list[Candidate], hashes: dict[str, str]) -> None:
        """Give each candidate its figures, and sort them. `hashes` identifies their files."""
        self._hashes = hashes
        for candidate in candidates:
            if candidate.file and not candidate.note:
                opener = partial(Segmenter, candidate.file, **self._options, **candidate.options())
                key = self.baseline.describe(), hashes[candidate.file]
                try:
                    with _opened_on_demand(opener) as engine:
                        compare = partial(self._trial.compare, engine)
                        comparison = self._measured(Comparison, candidate, key, compare)
                        time = partial(self._trial.time, engine)
                        latency = self._measured(Latency, candidate, key, time)
                    candidate.figures = Figures.of(latency, comparison)
                except PidnetError as error:
                    _drop(candidate, error)
        candidates.sort(
            key=lambda c: (0, c.figures.latency_ms.p50) if c.figures else (1, c.status == "skipped")
        )

    def choose(
        self, candidates: list[Candidate], gate: Gate
    ) -> tuple[Candidate | None, Report, list[Difference]]:
        """Take the fastest inside the gate. The final images can only reject it."""
        measured = [(c, c.figures) for c in candidates if c.figures]
        no_floor = replace(gate, min_miou=None)  # which is a score on the final images
        for candidate, figures in measured:
            candidate.note = "; ".join(no_floor.failures(figures.comparison))
            candidate.status = "outside" if candidate.note else "inside"
        for candidate, _ in measured:
            if candidate.status != "inside":
                continue
            try:
                report, worst = self._prove(candidate, gate)
            except LabelsDoNotFitError:
                raise
            except PidnetError as error:  # such as a GPU with no room for PyTorch too
                _drop(candidate, error)
                continue
            if report.passed:
                candidate.status = "chosen"
                return candidate, report, worst
            candidate.status = "outside"
            candidate.note = f"on the final images, {'; '.join(report.failures)}"
        if not (measured := [pair for pair in measured if pair[0].figures]):
            if wrong := next((c for c in candidates if c.status == "outside"), None):
                raise CheckError(f"no engine gives a result: {wrong.note}")
            raise PidnetError(f"no engine can run here: {candidates[0].note}")
        nearest = min(measured, key=lambda pair: (pair[1].miou_drop or 0, -pair[1].agreement))[0]
        return None, *self._prove(nearest, gate)

    def _describe_baseline(self, size: Size, device: str) -> Candidate:
        row = partial(Candidate, status="baseline")
        if self._against is None:
            return row(backend="torch", device=torch_device(device), precision="fp32", size=size)
        with self._open_baseline(size, device).segmenter as model:
            how = {name: getattr(model, name) for name in ("backend", "device", "precision")}
            return row(**how, size=model.size or size)

    def _open_baseline(self, size: Size, device: str) -> Baseline:
        if self._against is not None:
            return open_other(self._against, self._card, size, device, **self._options)
        segmenter = Segmenter(
            self._weights,
            variant=self._card.variant,
            backend="torch",
            device=torch_device(device),
            size=size,
            **self._options,
        )
        return Baseline(segmenter, self._weights, self._card)

    def _measured(
        self, kind: type[Value], candidate: Candidate, key: object, compute: Callable[[], Value]
    ) -> Value:
        def announced() -> Value:
            _log.info("%s %s", "Timing" if kind is Latency else "Measuring", candidate.describe())
            return compute()

        own = self._choice_key, key, candidate.describe(), kind.__name__
        return self._ledger.value(
            kind, own, announced, lambda found: not (isinstance(found, Latency) and found.busy)
        )

    def _prove(self, candidate: Candidate, gate: Gate) -> Proof:
        def run() -> Proof:
            _log.info("Scoring %s on the final images", candidate.describe())
            gallery = Gallery()
            report = bench(
                str(candidate.file),
                self._roles.score,
                weights=self._weights if self._against is None else None,
                against=self._against,
                baseline_size=self.baseline.size,
                seconds=2 * self._seconds,
                gallery=gallery,
                **self._options,
                **candidate.options(),
            )
            return report, gallery.worst

        own = candidate.file, self._hashes[str(candidate.file)], candidate.describe()
        key = self._key, fingerprint(self._roles.score), self.baseline.size, own
        report, worst = self._ledger.value(
            tuple[Report, list[Difference]], key, run, lambda proof: not proof[0].busy
        )
        return report.judged_by(gate), worst


@contextmanager
def _opened_on_demand(opener: Callable[[], Segmenter]) -> Iterator[Callable[[], Segmenter]]:
    """Open a model at most once, and not at all if its measurements are reused."""
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(opener()))


def _merit(found: Comparison) -> float:
    """Return the mIoU, unless the labels hold one class, where finding nothing scores best."""
    labelled = sum(bool(one.labelled_pixels) for one in found.classes.values())
    return (found.miou or 0) if labelled > 1 else 0


def _check_labels(best: Trial, largest: Trial) -> None:
    try:
        best.check_labels("PyTorch")
    except LabelsDoNotFitError:
        largest.check_labels("PyTorch")  # whose masks show the cause, where the best is by luck
        raise


def _drop(candidate: Candidate, error: PidnetError) -> None:
    """Take out a candidate that cannot run, or whose output is not even a mask."""
    candidate.status = "outside" if isinstance(error, CheckError) else "skipped"
    candidate.figures, candidate.note = None, printable(str(error))
