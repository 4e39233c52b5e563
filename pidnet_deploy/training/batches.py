"""Batches that depend on the seed and the step alone, so a resumed run sees the same ones."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.workers import usable_cores
from pidnet_deploy.training.distributed import Distributed
from pidnet_deploy.training.recipe import Recipe
from pidnet_deploy.training.tasks import Objective

_MAX_LOADERS = 12


class Batches:
    """One process's share of every batch. Batches are always full, as BN needs."""

    def __init__(self, task: Objective, recipe: Recipe, dist: Distributed) -> None:
        if recipe.batch_size % dist.world_size or recipe.batch_size < 2 * dist.world_size:
            raise PidnetError(
                f"a batch of {recipe.batch_size} does not give each of {dist.world_size} processes"
                " the same number of images, and at least two"
            )
        self._task, self._recipe, self._dist = task, recipe, dist
        self.per_epoch = max(task.train_size // recipe.batch_size, 1)
        self._epoch, self._order = -1, np.arange(0)

    def __getitem__(self, step: int) -> list[torch.Tensor] | PidnetError:
        epoch, place = divmod(step, self.per_epoch)
        seed, count, images = self._recipe.seed, self._recipe.batch_size, self._task.train_size
        if self._epoch != epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([seed, epoch]).permutation(images)
        positions = range(place * count, (place + 1) * count)
        try:
            items = [
                self._task.item(self._order[n % images], np.random.default_rng([seed, epoch, n, 1]))
                for n in positions[self._dist.rank :: self._dist.world_size]
            ]
        except PidnetError as error:  # a loader process would bury it in a traceback
            return error
        return [torch.from_numpy(np.stack(column)) for column in zip(*items, strict=True)]

    def between(self, start: int, stop: int) -> Iterator[list[torch.Tensor]]:
        """Yield the batches of these steps. On a CPU with few cores, no loader process is used."""
        on_gpu, cores = self._dist.device != "cpu", usable_cores() // self._dist.local_world_size
        loaders = min(cores - 1 if on_gpu else cores // 6, _MAX_LOADERS)
        loader: DataLoader[Any] = DataLoader(
            self,  # type: ignore[arg-type]
            batch_size=None,
            sampler=range(start, stop),
            num_workers=max(loaders, 0),
            pin_memory=on_gpu,
            # From Python 3.14 the default imports the main script again, which would train again.
            multiprocessing_context="fork" if loaders > 0 and sys.platform == "linux" else None,
        )
        for batch in loader:
            if isinstance(batch, PidnetError):
                raise batch
            yield batch
