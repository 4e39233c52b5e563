"""The stages of a run. Each prunes in rounds until it measures its speed-up, and then recovers.

A run for one speed-up has one stage. A search for the fastest network inside a budget has several.
Every process takes the same path and trains; only rank 0 prunes, measures and writes.
"""

import logging
import math
from dataclasses import dataclass
from typing import Any

from pidnet_deploy.compression import pruning
from pidnet_deploy.compression.channels import trace_channels
from pidnet_deploy.compression.criteria import Criteria
from pidnet_deploy.compression.judge import Judge
from pidnet_deploy.compression.state import Clock, CompressFolder, CompressState, Stage
from pidnet_deploy.compression.student import Student
from pidnet_deploy.evaluation.compression_results import Trial
from pidnet_deploy.models import save_model
from pidnet_deploy.models.architecture import StateDict
from pidnet_deploy.models.network import Network
from pidnet_deploy.report.compress import describe_trial
from pidnet_deploy.training.distributed import Distributed

_log = logging.getLogger(__name__)
# On the speed-up, so that it holds when it is measured again: the aim, and what is accepted.
_MARGIN, _LEAST_MARGIN = 1.035, 1.02
_PRUNING_SHARE = 0.25  # of a stage's time
_OVERSHOOT = 1.08  # past the aim; the last round is then repeated with a smaller cut
_LEAST_RECOVERY = 0.25  # of a stage's time
_ROUND_SECONDS = 8  # at least, where the time allows
_SMALLEST_CUT = 0.06  # of the cost, in one round
_IMPORTANCE_SHARE = 0.25  # of a round's time
_SEARCH_STAGES = 3, 6  # the fewest and the most
_MINUTES_PER_STAGE = 3


@dataclass
class Search:
    """`saved` holds the tensors of a resumed run."""

    original: Network  # with the card that its pruned forms get
    start: Network | None  # an earlier run's result, to go on from
    student: Student
    criteria: Criteria
    judge: Judge | None  # in rank 0
    folder: CompressFolder
    state: CompressState
    saved: StateDict
    clock: Clock
    dist: Distributed
    bar: Any

    def __post_init__(self) -> None:
        self._original_cost = self._cost(self.original)
        self._best = self._saved_network("best.") if self.state.trials else None
        self._written: Network | None = None  # to best.safetensors

    def run(self, minutes: float) -> None:
        """Run the stages that are left."""
        state = self.state
        if self.start and not state.trials:
            _log.info("Measuring the network of --start-from, as it is.")
            self._trial(self.start, _own_paths(self.start), recovered=True)
            self._checkpoint()  # as there may be no time for a stage
        if minutes != state.minutes:
            self._plan(minutes)
        while state.stage or state.stages_left:
            if stage := state.stage:
                _log.info("Resuming after %.1f minutes.", state.seconds / 60)
                model = self._saved_network("model.")
            else:
                stage, model = self._new_stage()
                self._checkpoint(model)
            if stage.recovery_start is None:
                model = self._prune(stage, model)
                stage.recovery_start = self._now()
                self._checkpoint(model)
            self.bar.desc = "Recovering"
            until = stage.end - self._reserve(trials=1)
            model = self.student.distil(model, stage, until, self._save, self.saved)
            self._trial(model, stage.origins, recovered=stage.step > 0)
            state.stage = None
            if self._now() + self._reserve(trials=2) > 60 * minutes:
                state.stages_left = 0
            self._checkpoint()
        self.bar.desc, self.bar.n, self.bar.postfix = "Done", self.bar.total, None
        self.dist.on_rank0(self._write_best)  # a kill may have come before it was written

    def _plan(self, minutes: float) -> None:
        """Divide the time among stages, at the start or when a resumed run has another bound."""
        state, now = self.state, self._now()
        state.minutes, left = minutes, 60 * minutes - now
        if stage := state.stage:
            stage.end = now + left / (state.stages_left + 1)
        elif left > self._reserve(trials=1) or not state.trials:
            fewest, most = (1, 1) if self.criteria.speedup else _SEARCH_STAGES
            stages = min(max(round(left / 60 / _MINUTES_PER_STAGE), fewest), most)
            state.stages_left = max(min(stages, int(left / self._reserve(trials=3))), 1)
        else:
            state.stages_left = 0

    def _new_stage(self) -> tuple[Stage, Network]:
        """Start from the best network so far, unless the search must back off from it."""
        state, model, reached = self.state, self.original, 1.0
        origins = _own_paths(model)
        if self._best:
            best = state.trials[state.best]
            if self.criteria.speedup or not self.criteria.failures(best):
                model, origins, reached = self._best, state.best_origins, best.speedup
        speedup, now = self.criteria.next_speedup(state.trials), self._now()
        cost = self._cost(model)
        state.stage = Stage(
            speedup=speedup,
            start=now,
            end=now + (60 * state.minutes - now) / state.stages_left,
            start_cost=cost,
            target_cost=cost * reached / (speedup * _MARGIN),
            origins=origins,
            recovery_start=now if reached >= speedup else None,
        )
        state.stages_left -= 1
        _log.info("Aiming at %.2fx, for %.1f minutes.", speedup, max(state.stage.end - now, 0) / 60)
        return state.stage, model

    def _prune(self, stage: Stage, model: Network) -> Network:
        """Prune until the stage's speed-up is measured, or nothing more can go, or time is up."""
        self.bar.desc = f"Pruning to {stage.speedup:.2f}x"
        length = max(stage.end - stage.start, 0)
        seconds, whole_cut = _PRUNING_SHARE * length, math.log(stage.start_cost / stage.target_cost)
        rounds = max(min(int(seconds / _ROUND_SECONDS), round(whole_cut / _SMALLEST_CUT)), 1)
        while True:
            previous, origins, began = model, stage.origins, self._now()
            deadline = stage.end - self._reserve(trials=2) - _LEAST_RECOVERY * length
            share = 0 if began > deadline else math.exp(-whole_cut / rounds)
            target = max(self._cost(model) * share, stage.target_cost)
            until = began + _IMPORTANCE_SHARE * seconds / rounds
            model = self.student.prune(model, stage, target, until)
            if (cost := self._cost(model)) > target:
                _log.info("Nothing more can be pruned.")
                return model
            # A search takes whichever speed-up the estimate gives.
            if cost <= stage.target_cost and (began > deadline or not self.criteria.speedup):
                return model
            until = min(began + seconds / rounds, deadline)
            model = self.student.distil(model, stage, until, self._save, {})
            if cost <= stage.target_cost:
                reached = self._trial(model, stage.origins, recovered=False).speedup
                wanted = stage.speedup * _MARGIN
                overshot = reached > wanted * _OVERSHOOT and not stage.backed_off
                if reached >= stage.speedup * _LEAST_MARGIN and not overshot:
                    return model
                if overshot and self._now() > deadline:  # no time to measure a smaller cut
                    return model
                stage.target_cost = next_target(self._original_cost, cost, reached, wanted)
                stage.target_cost = min(stage.target_cost, 0.99 * stage.start_cost)
                if overshot:
                    model, stage.origins, stage.backed_off = previous, origins, True
                _log.info("Undoing the last round." if overshot else "Pruning further.")
            self._checkpoint(model)

    def _trial(self, model: Network, origins: dict[str, str], recovered: bool) -> Trial:
        """Measure a network, and keep it if it is the best so far."""
        state, began = self.state, self._now()

        def measure() -> Trial:
            assert self.judge
            footprint = pruning.footprint(model, self.student.size, origins)
            return self.judge.trial(model, footprint, recovered, began / 60)

        state.trials.append(trial := self.dist.on_rank0(measure))
        state.trial_seconds = max(state.trial_seconds, self._now() - began)
        self.bar.clear()
        _log.info("%s.", describe_trial(trial))
        if self.criteria.best([state.trials[state.best], trial]) is trial:
            self._best, state.best_origins = model, origins
            state.best = len(state.trials) - 1
        return trial

    def _reserve(self, trials: int) -> float:
        """Return the seconds to set aside for some trials, and for writing the results."""
        return 1.2 * trials * self.state.trial_seconds + 2

    def _checkpoint(self, model: Network | None = None) -> None:
        self.dist.on_rank0(lambda: self._save(model.state_dict(prefix="model.") if model else {}))

    def _save(self, tensors: StateDict) -> None:
        """The state holds the best network too, so that it always matches the trials."""
        self.state.seconds = self.clock()
        best = self._best.state_dict(prefix="best.") if self._best else {}
        self.folder.write_state(self.state, tensors | {k: v.clone() for k, v in best.items()})
        self._write_best()

    def _write_best(self) -> None:
        if self._best and self._best is not self._written:
            save_model(self._best, self.folder.best)
            self._written = self._best

    def _saved_network(self, prefix: str) -> Network:
        tensors = {k.removeprefix(prefix): v for k, v in self.saved.items() if k.startswith(prefix)}
        return pruning.rebuild(self.original.card, tensors)

    def _cost(self, model: Network) -> int:
        return pruning.cost(trace_channels(model, self.student.size))

    def _now(self) -> float:
        return self.dist.on_rank0(self.clock)


def _own_paths(model: Network) -> dict[str, str]:
    return {path: path for path in pruning.conv_widths(model)}


def next_target(original_cost: int, cost: int, reached: float, wanted: float) -> float:
    """Estimate the cost that gives the wanted speed-up, if latency is linear in the cost."""
    slope = max(1 - 1 / reached, 1e-3) / (original_cost - cost)
    estimate = cost - (1 / reached - 1 / wanted) / slope
    if reached > wanted:
        return min(estimate, cost * reached / wanted)
    return min(max(estimate, cost * (reached / wanted) ** 2), 0.98 * cost)
