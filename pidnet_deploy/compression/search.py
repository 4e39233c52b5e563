"""The stages of a run. Each prunes in rounds until it measures its speed-up, and then recovers.

A run for one speed-up has one stage. A search for the fastest network inside a budget has several.
Every process trains; only rank 0 prunes, measures and writes.
"""

import logging
import math
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.compression import pruning
from pidnet_deploy.compression.channels import trace_channels
from pidnet_deploy.compression.criteria import Criteria
from pidnet_deploy.compression.importance import channel_importance
from pidnet_deploy.compression.judge import Judge
from pidnet_deploy.compression.recovery import ENDLESS, TimedLoop
from pidnet_deploy.compression.state import Clock, CompressFolder, CompressState, Stage
from pidnet_deploy.core.files import read_bytes
from pidnet_deploy.evaluation.compression_results import Footprint, Trial
from pidnet_deploy.models import save_model
from pidnet_deploy.models.containers import unpack
from pidnet_deploy.models.network import Network, normalise
from pidnet_deploy.report.compress import describe_trial
from pidnet_deploy.training.batches import Batches
from pidnet_deploy.training.distillation import Distillation
from pidnet_deploy.training.distributed import Distributed
from pidnet_deploy.training.recipe import Recipe
from pidnet_deploy.training.trainer import Trainer

_log = logging.getLogger(__name__)
_MARGIN = 1.03  # on the speed-up, so that it holds when it is measured again
_PRUNING_SHARE = 0.25  # of a stage's time
_ROUND_SECONDS = 8  # at least, where the time allows
_SMALLEST_CUT = 0.06  # of the cost, in one round; more rounds than this gives gain nothing
_IMPORTANCE_SHARE = 0.25  # of a round's time
_MAX_IMPORTANCE_BATCHES = 32
_SEARCH_STAGES = 3, 6  # the fewest and the most
_MINUTES_PER_STAGE = 3


@dataclass
class Search:
    """Changes `state` in step in every process, so that all take the same path."""

    original: Network  # with the card that its pruned forms get
    size: Size
    task: Distillation
    recipe: Recipe
    criteria: Criteria
    judge: Judge | None  # in rank 0
    folder: CompressFolder
    state: CompressState
    clock: Clock
    dist: Distributed
    bar: Any

    def __post_init__(self) -> None:
        self._original_cost = self._cost(self.original)

    def run(self, minutes: float, saved: dict[str, Tensor]) -> None:
        """Run the stages that are left. `saved` holds the tensors of an interrupted one."""
        state = self.state
        if minutes != state.minutes:
            self._plan(minutes)
        while state.stage or state.stages_left:
            stage, model = self._resume_stage(saved) if state.stage else self._new_stage()
            if stage.phase == "pruning":
                model, saved = self._prune(stage, model), {}
            model, saved = self._recover(stage, model, saved), {}
            self._trial(stage, model, recovered=True)
            state.stage = None
            if self._now() + 2 * state.trial_seconds > 60 * minutes:
                state.stages_left = 0
            self.dist.on_rank0(lambda: self._save({}))

    def _plan(self, minutes: float) -> None:
        """Divide the time among stages, at the start or when a resumed run has another bound."""
        state, left = self.state, minutes - self._now() / 60
        state.minutes = minutes
        if stage := state.stage:
            stage.end = self._now() + 60 * left / (state.stages_left + 1)
        elif left > 0 or not state.trials:
            fewest, most = (1, 1) if self.criteria.speedup else _SEARCH_STAGES
            state.stages_left = min(max(round(left / _MINUTES_PER_STAGE), fewest), most)

    def _new_stage(self) -> tuple[Stage, Network]:
        """Start from the best network so far, unless the search must back off from it."""
        state, model = self.state, self.original
        origins = {path: path for path in pruning.conv_widths(model)}
        speedup, reached = self.criteria.next_speedup(state.trials), 1.0
        if state.trials:
            best = self.criteria.best(state.trials)
            if self.criteria.speedup or not self.criteria.failures(best):
                file = self.folder.best
                tensors = self.dist.on_rank0(lambda: unpack(read_bytes(file), file).tensors)
                model, origins = pruning.rebuild(model.card, tensors), state.best_origins
                reached = best.speedup
        now, cost = self._now(), self._cost(model)
        end = now + (60 * state.minutes - now) / state.stages_left
        state.stages_left -= 1
        state.stage = Stage(speedup, now, end, cost, cost * reached / (speedup * _MARGIN), origins)
        if reached >= speedup:
            state.stage.phase, state.stage.recovery_start = "recovery", now
        _log.info("Aiming at %.2fx, for %.1f minutes.", speedup, max(end - now, 0) / 60)
        return state.stage, model

    def _resume_stage(self, saved: dict[str, Tensor]) -> tuple[Stage, Network]:
        assert self.state.stage
        tensors = {k.removeprefix("model."): v for k, v in saved.items() if k.startswith("model.")}
        _log.info("Resuming after %.1f minutes.", self.state.seconds / 60)
        return self.state.stage, pruning.rebuild(self.original.card, tensors)

    def _prune(self, stage: Stage, model: Network) -> Network:
        """Prune until the measured speed-up is the stage's, or until nothing more can go."""
        self.bar.desc = f"Pruning to {stage.speedup:.2f}x"
        seconds = _PRUNING_SHARE * max(stage.end - stage.start, 0)
        whole_cut = math.log(stage.start_cost / stage.target_cost)
        rounds = max(min(int(seconds / _ROUND_SECONDS), round(whole_cut / _SMALLEST_CUT)), 1)
        while True:
            before, began = self._cost(model), self._now()
            target = max(before * math.exp(-whole_cut / rounds), stage.target_cost)
            model = self._cut(stage, model, target, began + _IMPORTANCE_SHARE * seconds / rounds)
            cost = self._cost(model)
            if cost == before:
                _log.info("Nothing more can be pruned.")
                break
            end = min(began + seconds / rounds, stage.end - 3 * self.state.trial_seconds)
            model = self._train(model, None, end)
            if cost <= stage.target_cost:
                reached = self._trial(stage, model, recovered=False).speedup
                if reached >= stage.speedup * _MARGIN:
                    break
                stage.target_cost = self._next_target(cost, reached, stage.speedup * _MARGIN)
            self.dist.on_rank0(lambda: self._save(model.state_dict(prefix="model.")))  # noqa: B023
        stage.phase, stage.recovery_start = "recovery", self._now()
        return model

    def _next_target(self, cost: int, reached: float, wanted: float) -> float:
        """Extend the line through the original's cost and latency, and the latest ones."""
        slope = max(1 - 1 / reached, 1e-3) / (self._original_cost - cost)
        estimate = cost - (1 / reached - 1 / wanted) / slope
        return min(max(estimate, cost * (reached / wanted) ** 2), 0.98 * cost)

    def _cut(self, stage: Stage, model: Network, target: float, until: float) -> Network:
        """Score the channels until this time, and prune to the target cost."""
        recipe = self._next_recipe()

        def images() -> Any:
            batches = Batches(self.task, recipe, self.dist)
            for batch in batches.between(0, _MAX_IMPORTANCE_BATCHES):
                yield normalise(batch[0].to(self.dist.device), model.card, channels_last=True)
                if self.clock() > until:
                    return

        def cut() -> tuple[Network, dict[str, str]]:
            # A copy, since scoring moves BN's statistics.
            copy = pruning.rebuild(model.card, model.state_dict()).requires_grad_(False)
            copy.to(self.dist.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            graph = trace_channels(copy, self.size)
            importance = channel_importance(graph, images(), recipe.seed)
            plan = pruning.plan_pruning(model, graph, importance, target, stage.target_cost)
            return pruning.prune(model, graph, importance, plan)

        smaller, previous = self.dist.on_rank0(cut)
        stage.origins = {path: stage.origins[before] for path, before in previous.items()}
        return smaller

    def _recover(self, stage: Stage, model: Network, saved: dict[str, Tensor]) -> Network:
        self.bar.desc = "Recovering"
        return self._train(model, stage, stage.end - 1.2 * self.state.trial_seconds - 1, saved)

    def _train(
        self, model: Network, recovery: Stage | None, end: float, saved: Any = None
    ) -> Network:
        """Distil until `end`. In a `recovery` the learning rate decays, and steps are saved."""
        recipe = self._next_recipe()
        trainer = Trainer(model, self.task, recipe, self.dist)
        if recovery and recovery.step:
            trainer.restore(saved)

        def on_step(loss: float) -> None:
            self.state.images_seen += recipe.batch_size
            if recovery:
                recovery.step += 1
            self.bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            self.bar.update(min(int(self.clock()), self.bar.total) - self.bar.n)

        def on_save() -> None:
            self._save(trainer.state())

        batches = Batches(self.task, recipe, self.dist)
        start = recovery.recovery_start if recovery else None
        loop = TimedLoop(batches, trainer, self.dist, self.clock, start, end, on_step, on_save)
        loop.run_steps(recovery.step if recovery else 0, ENDLESS)
        return pruning.rebuild(model.card, trainer.average.state_dict())

    def _trial(self, stage: Stage, model: Network, *, recovered: bool) -> Trial:
        """Measure a network, and write it if it is the best so far."""
        state, began = self.state, self._now()

        def measure() -> Trial:
            assert self.judge
            sizes = footprint(model, self.size, stage.origins)
            return self.judge.trial(model, sizes, recovered, began / 60)

        state.trials.append(trial := self.dist.on_rank0(measure))
        state.trial_seconds = max(state.trial_seconds, self._now() - began)
        self.bar.clear()
        _log.info("%s.", describe_trial(trial))
        if self.criteria.best(state.trials) is trial:
            state.best_origins = stage.origins
            self.dist.on_rank0(lambda: save_model(model, self.folder.best))
        return trial

    def _next_recipe(self) -> Recipe:
        self.state.rounds += 1
        return replace(self.recipe, seed=(self.recipe.seed * 1009 + self.state.rounds) % 2**32)

    def _save(self, tensors: dict[str, Tensor]) -> None:
        self.state.seconds = self.clock()
        self.folder.write_state(self.state, tensors)

    def _cost(self, model: Network) -> int:
        return pruning.cost(trace_channels(model, self.size))

    def _now(self) -> float:
        return self.dist.on_rank0(self.clock)


def footprint(model: Network, size: Size, origins: dict[str, str] | None = None) -> Footprint:
    """Measure a network's size. `origins` renames its convs."""
    widths = {(origins or {}).get(k, k): v for k, v in pruning.conv_widths(model).items()}
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return Footprint(pruning.multiply_adds(trace_channels(model, size)), parameters, widths)
