"""The network, its optimiser and the moving average of its weights."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pidnet_deploy.core.errors import CheckError
from pidnet_deploy.runtime.torch_settings import cudnn_benchmark
from pidnet_deploy.training.distributed import Distributed, has_bf16
from pidnet_deploy.training.muon import Muon
from pidnet_deploy.training.recipe import Recipe
from pidnet_deploy.training.tasks import Objective

_POLY_POWER = 0.9
_BN_MOMENTUM = 0.1
_MIN_WARMUP = 100  # steps; AdamW's first ones move every weight by the whole rate


def learning_rate(recipe: Recipe, step: int, steps: int) -> float:
    """Return the schedule's rate. "step" divides it by ten after each third of the run."""
    warmup_steps = recipe.warmup * steps
    if warmup_steps and recipe.pretrained and recipe.optimizer == "adamw":
        warmup_steps = max(warmup_steps, _MIN_WARMUP)
    warm = min((step + 1) / (warmup_steps + 1), 1)
    if recipe.schedule == "step":
        return recipe.learning_rate * warm * 0.1 ** (3 * step // steps)
    return recipe.learning_rate * warm * (1 - step / steps) ** _POLY_POWER


def last_step(recipe: Recipe, steps: int) -> int:
    """Return how many of the schedule's steps are run, given `stop_below`."""
    for step in reversed(range(steps)):
        if learning_rate(recipe, step, steps) >= recipe.stop_below:
            return step + 1
    return steps


def _optimisers(
    model: nn.Module, recipe: Recipe, precision: str, min_muon_width: int
) -> dict[str, Optimizer]:
    """Return the optimisers, under the names that their saved state has."""
    params = [parameter for parameter in model.parameters() if parameter.requires_grad]
    decay = recipe.weight_decay
    if recipe.optimizer == "sgd":
        return {"optimiser": torch.optim.SGD(params, momentum=0.9, weight_decay=decay, fused=True)}
    optimisers: dict[str, Optimizer] = {}
    if recipe.optimizer == "muon":
        hidden = {p: None for p in params if p.ndim == 4 and min(p.shape[:2]) >= min_muon_width}
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        if hidden:  # a very narrow network has none
            optimisers["muon"] = Muon(list(hidden), decay, dtype)
        params = [parameter for parameter in params if parameter not in hidden]
    groups = [  # AdamW's decay is strong, and would shrink BN's scales too
        {"params": [p for p in params if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in params if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return optimisers | {"optimiser": torch.optim.AdamW(groups, fused=True)}


class _TaskForward(nn.Module):
    """Wraps `Objective.outputs` as a module's `forward`, the only method that DDP hooks."""

    def __init__(self, model: nn.Module, task: Objective) -> None:
        super().__init__()
        self.model, self._task = model, task

    def forward(self, pixels: Tensor) -> Any:
        return self._task.outputs(self.model, pixels)


class Trainer:
    """Trains channels last, and in BF16 where the device has it."""

    def __init__(
        self, model: nn.Module, task: Objective, recipe: Recipe, dist: Distributed
    ) -> None:
        self._task, self._recipe, self._dist = task, recipe, dist
        self._model = model.to(dist.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.average: nn.Module = copy.deepcopy(self._model).eval().requires_grad_(False)
        self._forward = dist.wrap_ddp(_TaskForward(self._model, task))
        kinds = nn.BatchNorm2d, nn.SyncBatchNorm
        fresh = () if recipe.pretrained else self._model.modules()
        self._norms = [module for module in fresh if isinstance(module, kinds)]
        self._device_type = torch.device(dist.device).type
        self.precision = "bf16" if has_bf16(dist.device) and recipe.mixed_precision else "fp32"
        self._optimisers = _optimisers(self._model, recipe, self.precision, task.min_muon_width)
        self._floats = [
            [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
            for module in (self.average, self._model)
        ]

    @cudnn_benchmark()  # this pays off for crops of one size, but not for validation images
    def step(self, batch: list[Tensor], step: int, steps: int) -> float:
        """Learn from a batch, and return its loss. One that is not finite changes no weight."""
        pixels, *targets = (tensor.to(self._dist.device, non_blocking=True) for tensor in batch)
        for norm in self._norms:  # a plain mean at first, so that initial values do not count
            norm.momentum = max(_BN_MOMENTUM, 1 / (step + 1))
        with torch.autocast(self._device_type, torch.bfloat16, self.precision == "bf16"):
            outputs = self._forward(pixels)
        loss = self._task.loss(outputs, *targets)
        self._model.zero_grad()
        loss.backward()
        value = self._dist.all_reduce(loss.detach()) / self._dist.world_size
        if not value.isfinite():
            raise CheckError(f"the loss is {float(value)} at step {step + 1}")
        for optimiser in self._optimisers.values():
            for group in optimiser.param_groups:
                group["lr"] = learning_rate(self._recipe, step, steps)
            optimiser.step()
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
        for part, optimiser in self._optimisers.items():
            for index, moments in optimiser.state_dict()["state"].items():
                state |= {f"{part}.{index}.{name}": value for name, value in moments.items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        """Load what `state()` returned."""
        parts = defaultdict[str, dict[str, Tensor]](dict)
        for key, tensor in state.items():
            part, _, name = key.partition(".")
            parts[part][name] = tensor
        self._model.load_state_dict(parts["model"])
        self.average.load_state_dict(parts["average"])
        for part, optimiser in self._optimisers.items():
            whole = optimiser.state_dict()
            params = [p for group in optimiser.param_groups for p in group["params"]]
            for key, tensor in parts[part].items():
                index, _, name = key.partition(".")
                if tensor.ndim:  # the fused optimisers pair elements by their place in memory
                    tensor = torch.empty_like(params[int(index)]).copy_(tensor)
                whole["state"].setdefault(int(index), {})[name] = tensor
            optimiser.load_state_dict(whole)
