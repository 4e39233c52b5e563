"""Whether a trial meets what was asked, which trial is best, and what to try next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from pidnet_deploy.compression.settings import DEFAULT_AGREEMENT, DEFAULT_MIOU_DROP, Settings
from pidnet_deploy.evaluation.comparison import Comparison
from pidnet_deploy.evaluation.compression_results import Trial
from pidnet_deploy.evaluation.gate import Gate

_GROWTH = 1.5  # of the speed-up, from one stage of the search to the next


@dataclass(frozen=True)
class Criteria:
    """With no `speedup`, the aim is the fastest network that passes the gate."""

    speedup: float | None
    gate: Gate
    needs_proof: bool  # whether the whole confidence interval must fit: the user set the limit

    @classmethod
    def of(cls, settings: Settings, classes: Sequence[str], labelled: bool) -> "Criteria":
        """Fill in the default limits."""
        budget = settings.budget
        if budget.max_miou_drop is None:
            budget = replace(budget, max_miou_drop=DEFAULT_MIOU_DROP)
        if budget.min_agreement is None and not labelled:
            budget = replace(budget, min_agreement=DEFAULT_AGREEMENT)
        gate = budget.gate("int8", classes, labels_decide=labelled)
        gate = structs.replace(gate, max_logit_error=None)  # retrained weights have other logits
        return cls(settings.speedup, gate, settings.budget.max_miou_drop is not None)

    def accuracy_failures(self, trial: Trial) -> list[str]:
        """Describe each limit on accuracy that a trial breaks."""
        return self.gate.failures(trial.comparison, needs_proof=self.needs_proof)

    def failures(self, trial: Trial) -> list[str]:
        """Describe all that a trial misses."""
        failures = self.accuracy_failures(trial)
        if not self._fast_enough(trial):
            wanted = f"{self.speedup:g}x was asked for" if self.speedup else "so it gains nothing"
            failures.insert(0, f"it is {trial.speedup:.2f}x as fast, and {wanted}")
        return failures

    def best(self, trials: Sequence[Trial]) -> Trial:
        """Return the one to keep. Where none passes, that is the closest."""

        def rank(trial: Trial) -> tuple[float, ...]:
            passed, accuracy = not self.failures(trial), _accuracy(trial.comparison)
            if self.speedup is None:
                return passed, trial.speedup if passed else 0, accuracy
            return passed, trial.recovered, self._fast_enough(trial), accuracy

        return max(trials, key=rank)

    def next_speedup(self, trials: Sequence[Trial]) -> float:
        """Return the next stage's aim. The search grows until a stage fails, and then bisects."""
        if self.speedup:
            return self.speedup
        passed = max((t.speedup for t in trials if not self.failures(t)), default=1.0)
        failed = [t.speedup for t in trials if t.recovered and self.accuracy_failures(t)]
        if too_fast := [speedup for speedup in failed if speedup > passed]:
            return math.sqrt(passed * min(too_fast))
        return passed * _GROWTH

    def _fast_enough(self, trial: Trial) -> bool:
        return trial.speedup >= self.speedup if self.speedup else trial.speedup > 1


def _accuracy(comparison: Comparison) -> float:
    return comparison.agreement if comparison.miou is None else comparison.miou
