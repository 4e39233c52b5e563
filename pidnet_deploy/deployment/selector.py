"""Ranking the candidates on the selection images, and confirming the best on the final images."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Card, Size
from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.core.files import PathLike, printable
from pidnet_deploy.deployment.result_cache import ResultCache
from pidnet_deploy.deployment.splits import DataSplits, fingerprint
from pidnet_deploy.evaluation import predictors
from pidnet_deploy.evaluation.bench import bench
from pidnet_deploy.evaluation.budget import Budget
from pidnet_deploy.evaluation.comparison import Comparator, Comparison, compare
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.evaluation.gate import Gate
from pidnet_deploy.evaluation.label_check import LabelsDoNotFitError, check_labels
from pidnet_deploy.evaluation.performance import time_predict
from pidnet_deploy.evaluation.predictors import Baseline, CachedBaseline, Runner
from pidnet_deploy.evaluation.results import Candidate, CandidateFigures, Report
from pidnet_deploy.evaluation.timing import Latency
from pidnet_deploy.models.named import locate
from pidnet_deploy.report.differences import Difference, WorstImages
from pidnet_deploy.report.wording import describe_candidate
from pidnet_deploy.runtime.segmenter import Segmenter

Value = TypeVar("Value")
_DECODED_BYTES = 2**27  # of images to keep in memory, since every candidate reads the same ones


class _FinalScore(Struct):
    report: Report
    worst: list[Difference]
    busy: bool  # `ResultCache` does not store a timing from a busy machine


@dataclass
class Selector:
    """Call `measure_baseline`, `measure` and `choose`, in that order.

    It measures one model at a time, and opens none whose results are all in the cache.
    """

    weights: PathLike
    against: PathLike | None  # another model, to be the baseline in place of PyTorch
    card: Card
    splits: DataSplits
    cache: ResultCache
    threads: int | None
    seconds: float  # for each timing
    progress: bool

    def __post_init__(self) -> None:
        against = None if self.against is None else locate(self.against, progress=self.progress)
        self._key = self.card, against and against.weights, self.threads, self.seconds
        self._options: dict[str, Any] = {"threads": self.threads, "progress": self.progress}

    def measure_baseline(self, sizes: Sequence[Size], device: str, budget: Budget) -> None:
        """Score the baseline at each size, and keep the best. Refuse labels that do not fit it."""
        data, largest = self.splits.selection, max(sizes)
        self._examples = examples = EvalSet(data, self.card, largest, _DECODED_BYTES)
        self._selection_key = self._key, fingerprint(data), largest
        baselines = {}
        for size in sizes:  # a model of --against may run at its own size instead
            describe = partial(self._describe_baseline, size, device)
            candidate = self.cache.value(Candidate, (self._key, size, device), describe)
            baselines[candidate.size] = replace(candidate, status="baseline")

        @cache
        def predictions(size: Size) -> CachedBaseline:
            return CachedBaseline(self._open_baseline(size, device), examples)

        @cache
        def score(size: Size) -> Comparator:  # against itself, to get its scores on the labels
            return compare(examples, predictions(size), predictions(size))

        def check_fit(best: Size) -> None:
            try:
                check_labels(score(best).baseline, examples.names, "PyTorch")
            except LabelsDoNotFitError:
                # On wrong labels every score is noise, and the largest size's diagnosis is surest.
                check_labels(score(max(baselines)).baseline, examples.names, "PyTorch")
                raise

        def comparison(size: Size) -> Comparison:
            return self._cached(Comparison, baselines[size], None, lambda: score(size).result())

        scores = {size: comparison(size) for size in baselines}
        best = max(baselines, key=lambda size: (_ranking_score(scores[size]), size[0] * size[1]))
        # With --against, it may be the other model that is poor; the final score checks both.
        if self.against is None and (budget.needs_labels or not self.card.weights.random):
            key = self._selection_key, best, "labels"
            self.cache.value(type(None), key, partial(check_fit, best))  # remembers a pass
        self.baseline, self._predictions = baselines[best], partial(predictions, best)
        with _opened_on_demand(partial(self._open_baseline, best, device)) as runner:
            self._add_figures(self.baseline, None, runner, scores[best])

    def measure(self, candidates: list[Candidate]) -> None:
        """Give each candidate that can run its figures, and sort them by speed."""
        for candidate in candidates:
            if candidate.file and not candidate.note:  # a note says why it cannot run
                try:
                    self._measure(candidate, candidate.file)
                except PidnetError as error:
                    _reject(candidate, error)
        candidates.sort(key=_fastest_first)

    def choose(
        self, candidates: list[Candidate], gate: Gate
    ) -> tuple[Candidate | None, Report, list[Difference]]:
        """Return the fastest that passes on both sets of images, and its final score.

        If none does, the final score is that of the most accurate.
        """
        selection_gate = replace(gate, min_miou=None)  # --min-miou applies to the final images
        for candidate in candidates:
            if candidate.figures:
                candidate.note = "; ".join(selection_gate.failures(candidate.figures.comparison))
                candidate.status = "outside" if candidate.note else "inside"
        for candidate in [c for c in candidates if c.status == "inside"]:
            try:
                report, worst = self._final_score(candidate, gate)
            except LabelsDoNotFitError:
                raise
            except PidnetError as error:  # such as a GPU with no room for PyTorch too
                _reject(candidate, error)
                continue
            if report.passed:
                candidate.status = "chosen"
                return candidate, report, worst
            candidate.status = "outside"
            candidate.note = f"on the final images, {'; '.join(report.failures)}"
        if measured := [(c, c.figures) for c in candidates if c.figures]:
            closest, _ = min(measured, key=lambda m: (m[1].miou_drop or 0, -m[1].agreement))
            return None, *self._final_score(closest, gate)
        if wrong := next((c for c in candidates if c.status == "outside"), None):
            raise CheckError(f"no engine gives a result: {wrong.note}")
        raise PidnetError(f"no engine can run here: {candidates[0].note}")

    def _describe_baseline(self, size: Size, device: str) -> Candidate:
        if self.against is None:
            return Candidate("torch", predictors.torch_device(device), "fp32", size)
        with self._open_baseline(size, device).segmenter as model:
            return Candidate(model.backend, model.device, model.precision, model.size or size)

    def _open_baseline(self, size: Size, device: str) -> Baseline:
        model, pytorch = self.against or self.weights, self.against is None
        return predictors.open_baseline(
            model, self.card, size, device, pytorch=pytorch, **self._options
        )

    def _measure(self, candidate: Candidate, file: str) -> None:
        def open_engine() -> Runner:
            return Runner(Segmenter(file, **self._options, **candidate.options()), file)

        def run_comparison() -> Comparison:
            baseline = self._predictions()  # closes its model before the engine is opened
            return compare(self._examples, engine(), baseline).result()

        key = describe_candidate(self.baseline), self.cache.hashes[file]
        with _opened_on_demand(open_engine) as engine:
            comparison = self._cached(Comparison, candidate, key, run_comparison)
            self._add_figures(candidate, key, engine, comparison)

    def _add_figures(
        self, candidate: Candidate, key: object, runner: Callable[[], Runner], score: Comparison
    ) -> None:
        def time() -> Latency:
            return time_predict([runner()], self._examples.timing_images, self.seconds)[0]

        latency = self._cached(Latency, candidate, key, time)
        candidate.figures = CandidateFigures(
            latency, score.agreement, score.miou, score.miou_drop, score
        )

    def _cached(
        self, kind: type[Value], candidate: Candidate, key: object, compute: Callable[[], Value]
    ) -> Value:
        """Return a measurement on the selection images."""
        name = describe_candidate(candidate)
        message = f"Timing {name}" if kind is Latency else f"Measuring {name}"
        key = self._selection_key, key, message
        return self.cache.value(kind, key, compute, message)

    def _final_score(self, candidate: Candidate, gate: Gate) -> tuple[Report, list[Difference]]:
        """Bench a candidate on the final images. The stored figures serve for any gate."""
        file, name = str(candidate.file), describe_candidate(candidate)

        def run() -> _FinalScore:
            report = bench(
                file,
                self.splits.final,
                weights=self.weights if self.against is None else None,
                against=self.against,
                baseline_size=self.baseline.size,
                seconds=2 * self.seconds,
                gallery=(pictures := WorstImages()),
                **self._options,
                **candidate.options(),
            )
            return _FinalScore(report, pictures.worst, report.busy)

        data = fingerprint(self.splits.final)
        key = self._key, data, self.baseline.size, file, self.cache.hashes[file], name
        score = self.cache.value(_FinalScore, key, run, f"Scoring {name} on the final images")
        return score.report.with_gate(gate), score.worst


@contextmanager
def _opened_on_demand(opener: Callable[[], Runner]) -> Iterator[Callable[[], Runner]]:
    """Yield a function that opens the model on its first call. It is closed with the block."""
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(closing(opener())))


def _fastest_first(candidate: Candidate) -> tuple[int, float]:
    """Order the measured by latency, then those that failed, and then the skipped."""
    if candidate.figures:
        return 0, candidate.figures.latency_ms.p50
    return 1, candidate.status == "skipped"


def _ranking_score(result: Comparison) -> float:
    """Return the mIoU, or 0 if one class is labelled: mIoU then misleads, so size decides."""
    labelled = sum(stats.labelled_pixels > 0 for stats in result.classes.values())
    return (result.miou or 0) if labelled > 1 else 0


def _reject(candidate: Candidate, error: PidnetError) -> None:
    """Mark a candidate that cannot run, or whose output is invalid."""
    candidate.status = "outside" if isinstance(error, CheckError) else "skipped"
    candidate.figures, candidate.note = None, printable(str(error))
