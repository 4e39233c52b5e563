"""The two things that are done to a network: one round of pruning, and a time of distillation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.compression import pruning
from pidnet_deploy.compression.channels import trace_channels
from pidnet_deploy.compression.importance import channel_importance
from pidnet_deploy.compression.recovery import ENDLESS, TimedLoop
from pidnet_deploy.compression.state import Clock, CompressState, Stage
from pidnet_deploy.models.architecture import StateDict
from pidnet_deploy.models.network import Network, normalise
from pidnet_deploy.training.batches import Batches
from pidnet_deploy.training.distillation import Distillation
from pidnet_deploy.training.distributed import Distributed
from pidnet_deploy.training.recipe import Recipe
from pidnet_deploy.training.trainer import Trainer

_MAX_IMPORTANCE_BATCHES = 32


@dataclass
class Student:
    """Every process calls these alike. They return new networks, on the CPU."""

    size: Size
    task: Distillation
    recipe: Recipe
    state: CompressState
    clock: Clock
    dist: Distributed
    show_loss: Callable[[float], None]

    def prune(self, model: Network, stage: Stage, target_cost: float, until: float) -> Network:
        """Score the channels until this time, and prune to the target."""
        batches = self._new_batches()

        def images() -> Iterator[Tensor]:
            for pixels, *_ in batches.between(0, _MAX_IMPORTANCE_BATCHES):
                yield normalise(pixels.to(self.dist.device), model.card, channels_last=True)
                if self.clock() > until:
                    return

        def cut() -> tuple[Network, dict[str, str]]:
            scored = _copy(model).requires_grad_(False)  # scoring moves BN's statistics
            scored.to(self.dist.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            graph = trace_channels(scored, self.size)
            importance = channel_importance(graph, images(), self.recipe.seed + self.state.rounds)
            plan = pruning.plan_pruning(model, graph, importance, target_cost, stage.target_cost)
            return pruning.prune(model, graph, importance, plan)

        smaller, previous = self.dist.on_rank0(cut)
        stage.origins = {path: stage.origins[before] for path, before in previous.items()}
        return smaller

    def distil(
        self,
        model: Network,
        stage: Stage,
        until: float,
        save: Callable[[StateDict], None],
        saved: StateDict,
    ) -> Network:
        """Train until this time. A recovery's learning rate decays, and it resumes from `saved`."""
        recovering = stage.recovery_start is not None
        trainer = Trainer(_copy(model), self.task, self.recipe, self.dist)
        if stage.step:
            trainer.restore(saved)

        def on_step(loss: float) -> None:
            self.state.images_seen += self.recipe.batch_size
            if recovering:
                stage.step += 1
            self.show_loss(loss)

        TimedLoop(
            self._new_batches(),
            trainer,
            self.dist,
            self.clock,
            decay_start=stage.recovery_start,
            end=until,
            on_step=on_step,
            on_save=lambda: save(trainer.state()),
        ).run_steps(stage.step, ENDLESS)
        return pruning.rebuild(model.card, trainer.average.state_dict())

    def _new_batches(self) -> Batches:
        """Return batches that no earlier round has had."""
        self.state.rounds += 1
        seed = self.recipe.seed * 2**20 + self.state.rounds
        return Batches(self.task, replace(self.recipe, seed=seed), self.dist)


def _copy(model: Network) -> Network:
    return pruning.rebuild(model.card, model.state_dict())
