"""Measuring the baseline and the engines, on the selection images and on the final images."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Size, format_size
from pidnet_deploy.core.files import PathLike
from pidnet_deploy.deployment.choice import ranking_miou
from pidnet_deploy.deployment.comparing import FidelityCheck, Renumbered
from pidnet_deploy.deployment.goal import Goal
from pidnet_deploy.deployment.result_cache import ResultCache
from pidnet_deploy.deployment.splits import DataSplits, fingerprint
from pidnet_deploy.deployment.weights import Model, class_ids
from pidnet_deploy.evaluation import predictors
from pidnet_deploy.evaluation.bench import bench
from pidnet_deploy.evaluation.comparison import Comparator, Comparison, Predictor, compare
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.evaluation.label_check import LabelsDoNotFitError, check_labels
from pidnet_deploy.evaluation.performance import time_predict
from pidnet_deploy.evaluation.predictors import CachedBaseline
from pidnet_deploy.evaluation.results import TAIL_CALLS, Candidate, CandidateFigures, Report
from pidnet_deploy.evaluation.runners import Baseline, Runner
from pidnet_deploy.evaluation.timing import Latency, measure
from pidnet_deploy.models import load_model, save_model
from pidnet_deploy.models.named import locate
from pidnet_deploy.report.differences import Difference, WorstImages
from pidnet_deploy.report.wording import describe_candidate
from pidnet_deploy.runtime.segmenter import Segmenter

Value = TypeVar("Value")
_DECODED_BYTES = 2**27  # of images to keep in memory, since every candidate reads the same ones


class FinalScore(Struct):
    """An engine on the final images. The figures serve for any gate."""

    report: Report
    worst: list[Difference]
    fidelity: Comparison | None
    busy: bool  # `ResultCache` does not store a timing from a busy machine


@dataclass
class Measurer:
    """Call `measure_baseline` first.

    It measures one model at a time, and opens none whose results are all in the cache.
    """

    sizes: Mapping[Model, Sequence[Size]]  # all that each set of weights may be built at
    against: PathLike | None  # another model, to be the baseline in place of PyTorch
    goal: Goal
    splits: DataSplits
    cache: ResultCache
    device: str  # for the baseline
    threads: int | None
    seconds: float  # for each timing
    progress: bool

    def __post_init__(self) -> None:
        against = None if self.against is None else locate(self.against, progress=self.progress)
        self._against = against and against.weights
        self._key = self._against, self.threads, self.seconds
        self._options: dict[str, Any] = {"threads": self.threads, "progress": self.progress}
        self.models = {model.name: model for model in self.sizes}
        data, largest = self.splits.selection, max(map(max, self.sizes.values()))
        self._selection_key = self._key, fingerprint(data), None if data else largest
        self._final_key = self._key, fingerprint(self.splits.final)
        room = _DECODED_BYTES // len(self.sizes)
        self._examples = {model: EvalSet(data, model.card, largest, room) for model in self.sizes}
        self._predictions = cache(self._predict)

    def measure_baseline(self) -> None:
        """Score each choice of baseline, and keep the best. Refuse labels that do not fit it."""
        own_weights, first = self.against is None, next(iter(self.sizes))
        baselines = {}
        for model in self.sizes if own_weights and self.goal.labelled else [first]:
            for size in self.sizes[model]:  # a model of --against may run at its own size instead
                describe = partial(self._describe_baseline, model, size)
                key = self._key, model.card, size, self.device
                candidate = self.cache.value(Candidate, key, describe)
                name = self._against.name if self._against else model.name
                baselines[model, candidate.size] = replace(
                    candidate, status="baseline", weights=name
                )

        @cache
        def score(model: Model, size: Size) -> Comparator:  # against itself, for the labels' scores
            predictions = self._predictions(model, size, own_weights)
            return compare(self._examples[model], predictions, predictions)

        def check_fit(model: Model, best: Size) -> None:
            names, who = self._examples[model].names, model.card.origin
            who = model.name if self.goal.several_weights else who
            if score(model, best).baseline.counts.any(1).sum() == 1:  # a few frames may be blank
                with closing(self._open_baseline(model, best, own_weights=True)) as runner:
                    final = compare(EvalSet(self.splits.final, model.card, best), runner, runner)
                return check_labels(final.baseline, names, who)
            try:
                check_labels(score(model, best).baseline, names, who)
            except LabelsDoNotFitError:
                # On wrong labels every score is noise, and the largest size's diagnosis is surest.
                check_labels(score(model, max(self.sizes[model])).baseline, names, who)
                raise

        def comparison(model: Model, size: Size) -> Comparison:
            candidate = baselines[model, size]
            return self._cached(
                Comparison, "Measuring", candidate, model.card, lambda: score(model, size).result()
            )

        scores = {pair: comparison(*pair) for pair in baselines}
        model, size = max(
            scores, key=lambda p: (ranking_miou(scores[p]) or 0, p[0] is first, prod(p[1]))
        )
        # With --against, it may be the other model that is poor; the final score checks both.
        if own_weights and (self.goal.budget.needs_labels or not model.card.weights.random):
            labels_key = self._selection_key, model.card, size, "labels"
            self.cache.value(
                type(None), labels_key, partial(check_fit, model, size)
            )  # keeps a pass
        self.baseline, self._baseline_model = baselines[model, size], model
        self._baseline_key = model.card, describe_candidate(self.baseline)
        with _opened_on_demand(partial(self._open_baseline, model, size, own_weights)) as runner:
            latency = self._time(self.baseline, model, model.card, runner)
        self.baseline.figures = _figures(latency, scores[model, size], None)

    def score_weights(self, model: Model, size: Size) -> Comparison:
        """Compare weights in PyTorch with the baseline, which shows if a size is worth building."""

        def run() -> Comparison:
            ours, theirs = self._predictions(model, size, True), self._baseline_for(model)
            return compare(self._examples[model], ours, theirs).result()

        key = self._selection_key, self._baseline_key, model.card, size
        return self.cache.value(
            Comparison, key, run, f"Scoring {model.name} at {format_size(size)}"
        )

    def measure(self, candidate: Candidate) -> None:
        """Give a candidate its figures on the selection images."""
        model, limit = self.models[candidate.weights], self.goal.max_latency
        examples = self._examples[model]

        def run_comparison() -> list[Comparison]:
            baseline = self._baseline_for(model)  # closes its model before the engine is opened
            checks = []
            if self.goal.trades_accuracy:
                checks.append(
                    FidelityCheck(examples, self._predictions(model, candidate.size, True))
                )
            found = compare(examples, engine(), baseline, checks)
            return [found.result(), *(check.result() for check in checks)]

        key = self._baseline_key, self.cache.hashes[str(candidate.file)]
        with _opened_on_demand(partial(self._open_engine, candidate)) as engine:
            score, *fidelity = self._cached(
                list[Comparison],
                "Measuring",
                candidate,
                (key, self.goal.trades_accuracy),
                run_comparison,
            )
            latency = self._time(candidate, model, key, engine)
            if limit is not None and latency.p50 <= limit and latency.calls < TAIL_CALLS:
                latency = self._cached(
                    Latency,
                    "Timing the tail of",
                    candidate,
                    key,
                    lambda: time_tail(engine(), examples, self.seconds),
                )
        candidate.figures = _figures(latency, score, next(iter(fidelity), None))

    def final_latency(self, candidate: Candidate) -> Latency:
        """Time a candidate alone on the final images, for long enough to show its tail."""

        def run() -> Latency:
            with closing(self._open_engine(candidate)) as engine:
                return time_tail(engine, self._final_examples(candidate), 2 * self.seconds)

        message = f"Timing {self._name(candidate)} on the final images"
        return self.cache.value(Latency, (self._final_key_of(candidate), "tail"), run, message)

    def final_score(self, candidate: Candidate) -> FinalScore:
        """Bench a candidate beside the baseline on the final images."""
        model = self.models[candidate.weights]

        def run() -> FinalScore:
            pictures, check = WorstImages(), None
            if self.goal.trades_accuracy:
                examples = self._final_examples(candidate)
                own = CachedBaseline(self._open_baseline(model, candidate.size, True), examples)
                check = FidelityCheck(examples, own, pictures)
            with self._baseline_file(model) as against:
                report = bench(
                    str(candidate.file),
                    self.splits.final,
                    weights=model.source if against is None else None,
                    against=against,
                    baseline_size=self.baseline.size,
                    seconds=2 * self.seconds,
                    gallery=check or pictures,
                    **self._options,
                    **candidate.options(),
                )
            fidelity = check.result() if check else None
            return FinalScore(report, pictures.worst, fidelity, report.busy)

        key = self._final_key_of(candidate), self.goal.trades_accuracy
        message = f"Scoring {self._name(candidate)} on the final images"
        score = self.cache.value(FinalScore, key, run, message)
        if self.against is None and score.report.against:  # the name of a temporary file
            score.report.against = self.baseline.weights
        return score

    @contextmanager
    def _baseline_file(self, model: Model) -> Iterator[PathLike | None]:
        """Yield the bench's `against`: None where the baseline is the engine's own weights."""
        best = self._baseline_model
        if self.against is not None or model is best:
            yield self.against
            return
        if best.card.foreign:
            with closing(self._open_baseline(best, self.baseline.size, True)) as original:
                yield original.model
            return
        with TemporaryDirectory() as folder:  # a copy, which has --variant and --classes applied
            network = load_model(best.source, best.card.variant)
            network.card = best.card
            save_model(network, file := Path(folder, "baseline.safetensors"))
            yield file

    def _describe_baseline(self, model: Model, size: Size) -> Candidate:
        if self.against is None:
            return Candidate(*predictors.original_backend(model.card, self.device), "fp32", size)
        with self._open_baseline(model, size, False).segmenter as other:
            return Candidate(other.backend, other.device, other.precision, other.size or size)

    def _open_baseline(self, model: Model, size: Size, own_weights: bool) -> Baseline:
        """Open these weights as they came, or else the model of --against with their class ids."""
        source = model.source if own_weights or self.against is None else self.against
        return predictors.open_baseline(
            source, model.card, size, self.device, own_weights=own_weights, **self._options
        )

    def _open_engine(self, candidate: Candidate) -> Runner:
        file = str(candidate.file)
        return Runner(Segmenter(file, **self._options, **candidate.options()), file)

    def _predict(self, model: Model, size: Size, own_weights: bool) -> CachedBaseline:
        return CachedBaseline(self._open_baseline(model, size, own_weights), self._examples[model])

    def _baseline_for(self, model: Model) -> Predictor:
        """Return the baseline's predictions, in the class ids of these weights."""
        best = self._baseline_model
        stored = self._predictions(best, self.baseline.size, self.against is None)
        return stored if model is best else Renumbered(stored, class_ids(best, model))

    def _final_examples(self, candidate: Candidate) -> EvalSet:
        return EvalSet(self.splits.final, self.models[candidate.weights].card, self.baseline.size)

    def _final_key_of(self, candidate: Candidate) -> object:
        file = str(candidate.file)
        engine = Path(file).name, self.cache.hashes[file], describe_candidate(candidate)
        return self._final_key, self._baseline_key, engine

    def _time(
        self, candidate: Candidate, model: Model, key: object, runner: Callable[[], Runner]
    ) -> Latency:
        def run() -> Latency:
            return time_predict([runner()], self._examples[model].timing_images, self.seconds)[0]

        return self._cached(Latency, "Timing", candidate, key, run)

    def _cached(
        self, kind: type[Value], verb: str, of: Candidate, key: object, run: Callable[[], Value]
    ) -> Value:
        """Return a measurement on the selection images."""
        key = self._selection_key, key, verb, describe_candidate(of)
        return self.cache.value(kind, key, run, f"{verb} {self._name(of)}")

    def _name(self, candidate: Candidate) -> str:
        return describe_candidate(candidate, with_weights=self.goal.trades_accuracy)


def time_tail(runner: Runner, examples: EvalSet, seconds: float) -> Latency:
    """Time enough calls that p99 does not rest on the slowest one or two."""
    frames = cycle(examples.timing_images)
    calls = {runner: lambda: runner.segmenter.predict(next(frames))}
    return measure(calls, seconds, TAIL_CALLS)[runner]


def _figures(latency: Latency, score: Comparison, fidelity: Comparison | None) -> CandidateFigures:
    return CandidateFigures(latency, score.agreement, score.miou, score.miou_drop, score, fidelity)


@contextmanager
def _opened_on_demand(opener: Callable[[], Runner]) -> Iterator[Callable[[], Runner]]:
    """Yield a function that opens the model on its first call. It is closed with the block."""
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(closing(opener())))
