"""Ranking the candidates on the selection images, and confirming the best on the final images."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.core.files import printable
from pidnet_deploy.deployment import choice
from pidnet_deploy.deployment.choice import Rung, accuracy_of, figures
from pidnet_deploy.deployment.goal import Goal
from pidnet_deploy.deployment.measurer import FinalScore, Measurer
from pidnet_deploy.deployment.weights import Model
from pidnet_deploy.evaluation.comparison import Comparison
from pidnet_deploy.evaluation.gate import Gate
from pidnet_deploy.evaluation.label_check import LabelsDoNotFitError
from pidnet_deploy.evaluation.results import ACCURACY_NOISE, Candidate, SkippedSize


class Outcome(NamedTuple):
    """The engine that the report is about, and its final score.

    If it was not chosen, it is the one to compress, or else the most accurate.
    """

    candidate: Candidate
    score: FinalScore
    to_compress: bool = False


@dataclass
class Selector:
    """Call `add` with what must be measured, `offer` with what may be, and then `choose`."""

    measurer: Measurer
    goal: Goal
    gates: Mapping[str, Gate]  # by the weights' name, as each may spell its classes differently
    build: Callable[[Model, Size], Iterable[Candidate]]

    def __post_init__(self) -> None:
        self.candidates: list[Candidate] = []
        self.skipped: list[SkippedSize] = []
        self._rungs: list[Rung] = []
        self._scores: dict[int, FinalScore] = {}  # by the candidate's id; busy ones are not cached
        self._under_min_miou = -math.inf  # the best accuracy that has missed --min-miou

    def add(self, sizes: Iterable[tuple[Model, Size]]) -> None:
        """Build these sizes, and measure and judge each candidate that can run."""
        built = [candidate for model, size in sizes for candidate in self.build(model, size)]
        for candidate in built:
            if not candidate.file or candidate.note:  # a note says why it cannot run
                continue
            try:
                self.measurer.measure(candidate)
            except PidnetError as error:
                _reject(candidate, error)
                continue
            too_slow = self.goal.latency_failures(figures(candidate).latency_ms)
            candidate.note = "; ".join([*too_slow, *self._accuracy_failures(candidate)])
            candidate.status = "outside" if candidate.note else "inside"
        self.candidates = sorted([*self.candidates, *built], key=_fastest_first)

    def offer(self, sizes: Iterable[tuple[Model, Size]]) -> None:
        """Score smaller sizes in PyTorch. `choose` builds those that can change its choice."""
        for model, size in sizes:
            score = self.measurer.score_weights(model, size)
            if self._selection_failures(model.name, score):
                reason = "outside the limits on accuracy, even in PyTorch"
                self.skipped.append(SkippedSize(model.name, size, reason))
            else:
                self._rungs.append(Rung(model.name, size, choice.accuracy(score)))
        self._rungs.sort(key=lambda rung: -rung.accuracy)

    def choose(self) -> Outcome:
        """Take the best that passes on both sets of images."""
        while True:
            inside = [c for c in self.candidates if c.status == "inside"]
            best = choice.choose(inside, self.goal.max_latency)
            reasons = self._unbuilt_rungs(inside)
            if rung := next((rung for rung, reason in reasons.items() if not reason), None):
                self.add([(self.measurer.models[rung.weights], rung.size)])
            elif best is None or self._confirm(best):
                break
        self.skipped += [SkippedSize(r.weights, r.size, reason) for r, reason in reasons.items()]
        if best:
            best.status = "chosen"
            return Outcome(best, self._final_score(best))
        return self._to_compress() or self._most_accurate()

    def _unbuilt_rungs(self, inside: list[Candidate]) -> dict[Rung, str]:
        """List them, most accurate first, each with any reason not to build it."""
        if (limit := self.goal.max_latency) is None:
            return {}
        built = {(candidate.weights, candidate.size) for candidate in self.candidates}
        to_beat = max([self._under_min_miou, *map(accuracy_of, inside)])
        return {
            rung: choice.why_not_build(rung, self._rungs, self.candidates, to_beat, limit)
            for rung in self._rungs
            if (rung.weights, rung.size) not in built
        }

    def _confirm(self, candidate: Candidate) -> bool:
        """Check a candidate on the final images, and mark it if it fails."""
        try:
            if self.goal.max_latency is not None:
                candidate.final_latency_ms = self.measurer.final_latency(candidate)
            failures = self.goal.latency_failures(candidate.final_latency_ms)
            failures = failures or self._final_failures(candidate)
        except LabelsDoNotFitError:
            raise
        except PidnetError as error:  # such as a GPU with no room for PyTorch too
            _reject(candidate, error)
            return False
        if failures:
            candidate.status = "outside"
            candidate.note = f"on the final images, {'; '.join(failures)}"
        return not failures

    def _to_compress(self) -> Outcome | None:
        """Find an engine whose only fault, on both sets of images, is its latency."""
        if (limit := self.goal.max_latency) is None:
            return None
        too_slow = [c for c in self.candidates if c.figures and not self._accuracy_failures(c)]
        while best := choice.choose_to_compress(too_slow, limit):
            if not (failures := self._final_failures(best)):
                best.final_latency_ms = best.final_latency_ms or self.measurer.final_latency(best)
                return Outcome(best, self._final_score(best), to_compress=True)
            if (reason := "; ".join(failures)) not in best.note:
                best.note += f"; on the final images, {reason}"
            floor = self._under_min_miou - ACCURACY_NOISE
            too_slow = [c for c in too_slow if c is not best and accuracy_of(c) >= floor]
        return None

    def _most_accurate(self) -> Outcome:
        if measured := [c for c in self.candidates if c.figures]:
            best = min(measured, key=lambda c: (figures(c).miou_drop or 0, -figures(c).agreement))
            return Outcome(best, self._final_score(best))
        if wrong := next((c for c in self.candidates if c.status == "outside"), None):
            raise CheckError(f"no engine gives a result: {wrong.note}")
        raise PidnetError(f"no engine can run here: {self.candidates[0].note}")

    def _selection_failures(self, weights: str, score: Comparison) -> list[str]:
        # --min-miou applies to the final images.
        return replace(self.gates[weights], min_miou=None).failures(score)

    def _accuracy_failures(self, candidate: Candidate) -> list[str]:
        found = figures(candidate)
        unfaithful = self.goal.fidelity_failures(found.fidelity)
        return unfaithful or self._selection_failures(candidate.weights, found.comparison)

    def _final_failures(self, candidate: Candidate) -> list[str]:
        score = self._final_score(candidate)
        if unfaithful := self.goal.fidelity_failures(score.fidelity):
            return unfaithful
        if (score.report.miou or 0) < (self.goal.budget.min_miou or 0):
            self._under_min_miou = max(self._under_min_miou, accuracy_of(candidate))
        return score.report.failures

    def _final_score(self, candidate: Candidate) -> FinalScore:
        if id(candidate) not in self._scores:
            self._scores[id(candidate)] = self.measurer.final_score(candidate)
        score = self._scores[id(candidate)]
        report = score.report.with_gate(self.gates[candidate.weights])
        if latency := candidate.final_latency_ms:  # the timing that the verdict rests on
            report = report.with_latency(latency)
        return replace(score, report=report)


def _fastest_first(candidate: Candidate) -> tuple[int, float]:
    """Order the measured by latency, then those that failed, and then the skipped."""
    if candidate.figures:
        return 0, candidate.figures.latency_ms.p50
    return 1, candidate.status == "skipped"


def _reject(candidate: Candidate, error: PidnetError) -> None:
    """Mark a candidate that cannot run, or whose output is invalid."""
    candidate.status = "outside" if isinstance(error, CheckError) else "skipped"
    candidate.figures, candidate.note = None, printable(str(error))
