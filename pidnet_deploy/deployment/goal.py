"""What a run asks of an engine: accuracy, latency, and fidelity to its own weights."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pidnet_deploy.deployment.choice import fits
from pidnet_deploy.evaluation.budget import Budget
from pidnet_deploy.evaluation.comparison import Comparison
from pidnet_deploy.evaluation.gate import Gate
from pidnet_deploy.evaluation.results import ANY_DROP
from pidnet_deploy.evaluation.timing import Latency


@dataclass(frozen=True)
class Goal:
    """The user's limits, and what decides their defaults."""

    budget: Budget
    max_latency: float | None  # in milliseconds
    labelled: bool
    several_weights: bool
    has_against: bool

    @property
    def trades_accuracy(self) -> bool:
        """Say whether an engine may differ from the baseline on purpose.

        The budget then cannot catch a broken one, so each is also compared with its own weights.
        """
        return self.several_weights or self.max_latency is not None

    def gate(self, classes: Sequence[str]) -> Gate:
        """Return the limits against the baseline. With a latency limit, none has a default."""
        budget = self.budget
        if self.max_latency is None:
            differs = budget.max_miou_drop is not None or self.has_against or self.several_weights
            return budget.gate("int8", classes, labels_decide=self.labelled and differs)
        gate = replace(budget.gate("int8", classes), max_class_loss=None, max_logit_error=None)
        drop = ANY_DROP if budget.max_miou_drop is None else gate.max_miou_drop
        return replace(gate, min_agreement=float(budget.min_agreement or 0), max_miou_drop=drop)

    def fidelity_failures(self, fidelity: Comparison | None) -> list[str]:
        """Describe how an engine's masks and logits stray from those of its own weights."""
        if fidelity is None:
            return []
        gate = Budget(max_logit_error=self.budget.max_logit_error).gate("int8", ())
        if not (failures := "; ".join(gate.failures(fidelity))):
            return []
        failures = re.sub(r" \([^()]*--min-agreement[^()]*\)", "", failures)  # it has no say here
        return [f"it is not a faithful copy of its weights: {failures}"]

    def latency_failures(self, latency: Latency | None) -> list[str]:
        """Describe how a timing misses the limit."""
        if self.max_latency is None or latency is None or fits(latency, self.max_latency):
            return []
        if latency.p50 > self.max_latency:
            return ["too slow"]
        return [f"its median fits, but its p99 is {latency.p99:.2f} ms"]
