"""The loop over steps, which training and compression share."""

import time
from abc import ABC, abstractmethod
from contextlib import closing

from pidnet_deploy.training.batches import Batches
from pidnet_deploy.training.distributed import Distributed
from pidnet_deploy.training.trainer import Trainer

_STEPS_BETWEEN_CHECKS = 10


class StepLoop(ABC):
    """Feeds batches to a trainer, and saves from time to time. Every process runs it."""

    seconds_between_saves = 60.0

    def __init__(self, batches: Batches, trainer: Trainer, dist: Distributed) -> None:
        self._batches, self._trainer, self._dist = batches, trainer, dist
        self._saved_at = time.monotonic()

    def run_steps(self, start: int, stop: int) -> None:
        """Run these steps, or as many of them as `planned_steps` allows."""
        with closing(self._batches.between(start, stop)) as batches:  # type: ignore[type-var]
            for step, batch in enumerate(batches, start):
                if (planned := self.planned_steps(step)) <= step:
                    break
                self.after_step(self._trainer.step(batch, step, planned))
                if (step + 1) % min(self._batches.per_epoch, _STEPS_BETWEEN_CHECKS) == 0:
                    self._dist.on_rank0(self._save_if_due)

    def save(self) -> None:
        """Write the point from which the run can be resumed. Only rank 0 calls this."""
        self.write_checkpoint()
        self._saved_at = time.monotonic()

    @abstractmethod
    def planned_steps(self, step: int) -> int:
        """Return the length of the learning rate's schedule, as it is known before this step."""

    @abstractmethod
    def after_step(self, loss: float) -> None:
        """Count a step."""

    @abstractmethod
    def write_checkpoint(self) -> None:
        """Write the files of `save`."""

    def _save_if_due(self) -> None:
        if time.monotonic() - self._saved_at > self.seconds_between_saves:
            self.save()
