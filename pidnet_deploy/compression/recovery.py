"""Training a pruned network for a given time, on the trainer's loop."""

import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.training.batches import Batches
from pidnet_deploy.training.distributed import Distributed
from pidnet_deploy.training.recipe import Recipe
from pidnet_deploy.training.steps import StepLoop
from pidnet_deploy.training.trainer import Trainer

ENDLESS = 10**9  # steps
_LARGEST_CROPS = {"cpu": (512, 768), "cuda": (1024, 1024)}
_BATCH_PIXELS = {"cpu": 700_000, "cuda": 8_000_000}  # for each process
_MAX_BATCH = 16
_RECIPE = Recipe(
    scales=(0.85, 1.5),
    colour_jitter=0.35,
    paste=0.3,
    optimizer="muon",
    learning_rate=1.5e-3,
    weight_decay=0.05,
    warmup=0,
)


def recovery_recipe(weights: str, size: Size, seed: int, dist: Distributed) -> Recipe:
    """Return the settings of distillation, with crops and batches that suit the device."""
    kind = dist.device.partition(":")[0]
    height, width = (
        min(max(side, 64), most) for side, most in zip(size, _LARGEST_CROPS[kind], strict=True)
    )
    batch = min(max(_BATCH_PIXELS[kind] // (height * width), 2), _MAX_BATCH) * dist.world_size
    return replace(_RECIPE, weights=weights, crop=(height, width), batch_size=batch, seed=seed)


class TimedLoop(StepLoop):
    """Runs until `end` on a clock. The learning rate falls to 0 from `decay_start`, if given."""

    seconds_between_saves = 20.0

    def __init__(
        self,
        batches: Batches,
        trainer: Trainer,
        dist: Distributed,
        clock: Callable[[], float],
        decay_start: float | None,
        end: float,
        on_step: Callable[[float], Any],
        on_save: Callable[[], Any],
    ) -> None:
        super().__init__(batches, trainer, dist)
        self._clock, self._decay_start, self._end = clock, decay_start, end
        self._on_step, self._on_save = on_step, on_save

    def planned_steps(self, step: int) -> int:
        now = self._dist.on_rank0(self._clock)  # every process must take the same steps
        if now >= self._end:
            return 0
        if self._decay_start is None or now <= self._decay_start:
            return ENDLESS
        share = (now - self._decay_start) / (self._end - self._decay_start)
        return max(math.ceil(step / share), step + 1)

    def after_step(self, loss: float) -> None:
        self._on_step(loss)

    def write_checkpoint(self) -> None:
        self._on_save()
