"""The network, its optimiser and the running average of its weights: one step at a time."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from pidnet_deploy.errors import CheckError
from pidnet_deploy.kernels.cpu.target import host
from pidnet_deploy.training.recipe import Recipe
from pidnet_deploy.training.tasks import Task
from pidnet_deploy.training.team import Team

_POLY_POWER = 0.9
_BN_MOMENTUM = 0.1


def learning_rate(recipe: Recipe, step: int, steps: int) -> float:
    """Return the schedule's rate. "step" divides it by ten after each third of the run."""
    warm = min((step + 1) / (recipe.warmup * steps + 1), 1)
    if recipe.schedule == "step":
        return recipe.learning_rate * warm * 0.1 ** (3 * step // steps)
    return recipe.learning_rate * warm * (1 - step / steps) ** _POLY_POWER


def last_step(recipe: Recipe, steps: int) -> int:
    """Return how many of the schedule's steps are run, given `stop_below`."""
    warm = int(recipe.warmup * steps) + 1
    late = (n for n in range(warm, steps) if learning_rate(recipe, n, steps) < recipe.stop_below)
    return next(late, steps) if recipe.stop_below else steps


class _Training(nn.Module):
    """Makes a task's way of running the network a `forward`, which DDP needs to see."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self._task = model, task

    def forward(self, pixels: Tensor) -> Any:
        return self._task.outputs(self.model, pixels)


class Learner:
    """Trains channels last, and in BF16 where the device has it."""

    def __init__(self, model: nn.Module, task: Task, recipe: Recipe, team: Team) -> None:
        self._task, self._recipe, self._team = task, recipe, team
        self._model = model.to(team.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.average: nn.Module = copy.deepcopy(self._model).eval().requires_grad_(False)
        self._forward = team.spread(_Training(self._model, task))
        kinds = nn.BatchNorm2d, nn.SyncBatchNorm
        fresh = () if recipe.pretrained else self._model.modules()
        self._norms = [module for module in fresh if isinstance(module, kinds)]
        self._kind = torch.device(team.device).type
        on_gpu = self._kind == "cuda"
        able = torch.cuda.is_bf16_supported(False) if on_gpu else host().has("avx512bf16")
        self.precision = "bf16" if able and recipe.mixed_precision else "fp32"

        learnt = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimiser: torch.optim.Optimizer
        if recipe.optimizer == "sgd":
            self._optimiser = torch.optim.SGD(
                learnt, momentum=0.9, weight_decay=recipe.weight_decay, fused=True
            )
        else:  # AdamW's decay is strong, and would shrink BN's scales too
            groups = [
                {"params": [p for p in learnt if p.ndim > 1], "weight_decay": recipe.weight_decay},
                {"params": [p for p in learnt if p.ndim <= 1], "weight_decay": 0.0},
            ]
            self._optimiser = torch.optim.AdamW(groups, fused=True)
        self._floats = [
            [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
            for module in (self.average, self._model)
        ]

    def step(self, batch: list[Tensor], step: int, steps: int) -> float:
        """Learn from a batch, and return its loss. One that is not finite changes no weight."""
        pixels, *targets = (tensor.to(self._team.device, non_blocking=True) for tensor in batch)
        for (
            norm
        ) in self._norms:  # a plain mean at first, so that no new network's statistics linger
            norm.momentum = max(_BN_MOMENTUM, 1 / (step + 1))
        with torch.autocast(self._kind, torch.bfloat16, self.precision == "bf16"):
            outputs = self._forward(pixels)
        loss = self._task.loss(outputs, *targets)
        self._optimiser.zero_grad()
        loss.backward()
        value = self._team.total(loss.detach()) / self._team.size
        if not value.isfinite():
            raise CheckError(f"the loss is {float(value)} at step {step + 1}")
        for group in self._optimiser.param_groups:
            group["lr"] = learning_rate(self._recipe, step, steps)
        self._optimiser.step()
        # The average spans about the last tenth of the steps so far, up to the recipe's limit.
        share = 1 - min(self._recipe.averaging, step / (step + 10))
        torch._foreach_lerp_(self._floats[0], self._floats[1], share)
        return float(value)

    def state(self) -> dict[str, Tensor]:
        """Return all that a resumed run needs."""
        modules = {"model": self._model, "average": self.average}
        state = {
            f"{n}.{k}": v for n, module in modules.items() for k, v in module.state_dict().items()
        }
        for index, moments in self._optimiser.state_dict()["state"].items():
            state |= {f"optimiser.{index}.{name}": value for name, value in moments.items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        """Take up where `state` was."""
        parts: dict[str, dict[str, Tensor]] = {"model": {}, "average": {}, "optimiser": {}}
        for key, tensor in state.items():
            part, _, name = key.partition(".")
            parts[part][name] = tensor
        self._model.load_state_dict(parts["model"])
        self.average.load_state_dict(parts["average"])
        whole = self._optimiser.state_dict()
        learnt = [
            parameter for group in self._optimiser.param_groups for parameter in group["params"]
        ]
        for key, tensor in parts["optimiser"].items():
            index, _, name = key.partition(".")
            if tensor.ndim:  # the fused optimisers pair elements by their place in memory
                tensor = torch.empty_like(learnt[int(index)]).copy_(tensor)
            whole["state"].setdefault(int(index), {})[name] = tensor
        self._optimiser.load_state_dict(whole)
