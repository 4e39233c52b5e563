"""Batches that depend on the seed and the step alone, so a resumed run sees the same ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.workers import usable_cores
from pidnet_deploy.training.distributed import Distributed
from pidnet_deploy.training.recipe import Recipe
from pidnet_deploy.training.tasks import Task

_MOST_LOADERS = 12


class Batches:
    """One process's share of every batch. Batches are always full, as BN needs."""

    def __init__(self, task: Task, recipe: Recipe, team: Distributed) -> None:
        if recipe.batch_size % team.size or recipe.batch_size < 2 * team.size:
            raise PidnetError(
                f"a batch of {recipe.batch_size} does not give each of {team.size} processes the"
                " same number of images, and at least two"
            )
        self._task, self._recipe, self._rank, self._size = task, recipe, team.rank, team.size
        self._on_gpu, self._cores = team.device != "cpu", usable_cores() // team.neighbours
        self.per_epoch = max(task.images // recipe.batch_size, 1)
        self._order: tuple[int, Any] = (-1, None)

    def __getitem__(self, step: int) -> list[torch.Tensor] | PidnetError:
        epoch, place = divmod(step, self.per_epoch)
        seed, count = self._recipe.seed, self._recipe.batch_size
        if self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([seed, epoch]).permutation(self._task.images)
        try:
            items = [
                self._task.item(
                    self._order[1][n % self._task.images],
                    np.random.default_rng([seed, epoch, n, 1]),
                )
                for n in range(place * count + self._rank, (place + 1) * count, self._size)
            ]
        except PidnetError as error:  # a loader process would bury it in a traceback
            return error
        return [torch.from_numpy(np.stack(column)) for column in zip(*items, strict=True)]

    def between(self, start: int, stop: int) -> Iterator[list[torch.Tensor]]:
        """Yield the batches of these steps. On a few cores, the network has better use for all."""
        loaders = min(self._cores - 1 if self._on_gpu else self._cores // 6, _MOST_LOADERS)
        loader: DataLoader[Any] = DataLoader(
            self,  # type: ignore[arg-type]
            batch_size=None,
            sampler=range(start, stop),
            num_workers=max(loaders, 0),
            pin_memory=self._on_gpu,
        )
        for batch in loader:
            if isinstance(batch, PidnetError):
                raise batch
            yield batch
