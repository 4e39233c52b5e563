"""Choosing each step's kernel by timing it on this GPU, once."""

import json
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Literal

import torch

from pidnet_deploy.artifacts.card import Shape
from pidnet_deploy.compiler.cuda.network import Network
from pidnet_deploy.compiler.cuda.steps import GpuStep, Option, Tile
from pidnet_deploy.core import cache
from pidnet_deploy.core.errors import PidnetError, summary
from pidnet_deploy.core.progress import bar
from pidnet_deploy.runtime.gpu.driver import CaptureError

_log = logging.getLogger(__name__)


class Tuner:
    """Finds the fastest kernel for each kind of step and input size, and caches it on disk."""

    def __init__(
        self, network: Network, platform: object, time: Callable[[Callable[[], None]], float]
    ) -> None:
        self._network, self._platform, self._time = network, platform, time
        self._chosen: dict[object, Option] = {}

    def compile_ahead(
        self,
        shape: Shape,
        threads: int,
        on_device: Callable[[], AbstractContextManager[object]],
        progress: bool,
    ) -> None:
        """Compile, on every core, the kernels of the steps that have no choice yet."""
        jobs = {
            (step.source, option): step
            for step in self._network.steps
            if self._cached_choice(step, shape) is False
            for option in step.options(shape, self._network.dtype)
            if option
        }

        def compile_one(step: GpuStep, tile: Tile) -> None:
            with on_device():
                step.compile(tile, self._network.dtypes)

        with ThreadPoolExecutor(threads) as pool:
            futures = [pool.submit(compile_one, step, tile) for (_, tile), step in jobs.items()]
            try:
                show = progress and bool(jobs)
                with closing(bar("Compiling kernels", show, futures, unit="kernel")) as waiting:
                    for future in waiting:
                        future.exception()  # `choose` handles a failure when it tries this kernel
            finally:
                pool.shutdown(cancel_futures=True)

    def choose(self, shape: Shape, step: GpuStep, launch: Callable[[Option], None]) -> Option:
        """Return the option to use. Each is tried on the step's real inputs."""
        if (known := self._cached_choice(step, shape)) is not False:
            return known
        options = step.options(shape, self._network.dtype)
        times, failure = {}, None
        for option in options:
            try:
                launch(option)
                times[option] = self._time(partial(launch, option)) if options[1:] else 0
            except CaptureError as error:  # it runs, and may well be the fastest
                _log.debug("%s could not be timed: %s", option or "cuDNN", error)
                times[option] = math.inf
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # too little shared memory, or no cuDNN plan for the form
                _log.debug("%s cannot run here: %s", option or "cuDNN", failure := error)
        if not times:
            raise PidnetError(f"no kernel runs on this GPU: {summary(failure or RuntimeError())}")
        best = min(times, key=times.__getitem__)
        key = self._key(step, shape)
        self._chosen[key] = best
        if math.inf not in times.values():  # or else the next start chooses again
            cache.save(cache.entry("choice", key), json.dumps(best).encode())
        return best

    def _key(self, step: GpuStep, shape: Shape) -> object:
        """Sizes within a factor of two share a choice."""
        scale = step.pixels(shape).bit_length()
        return step.source, scale, self._network.dtype, self._platform, cache.source_hash()

    def _cached_choice(self, step: GpuStep, shape: Shape) -> Option | Literal[False]:
        key = self._key(step, shape)
        if key not in self._chosen:
            if (stored := cache.load(cache.entry("choice", key))) is None:
                return False
            sizes = json.loads(stored)
            self._chosen[key] = sizes and Tile(*sizes)
        return self._chosen[key]
