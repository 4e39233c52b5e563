"""What a backend implements: a compiled model, and the sessions that run it and give logits.

Resizing, masks, threads and streaming are not a backend's concern: see pipeline.py.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import ORIGINAL, Card, Precision, Shape, Size, SizeOption
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.reference import Logits

Phase = Literal["preprocess", "transfers", "network", "mask"]
PHASES: tuple[Phase, ...] = ("preprocess", "transfers", "network", "mask")


class PhaseTimer:
    """Splits the time of one call among its phases."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._last = time.perf_counter()

    def mark(self, phase: Phase) -> None:
        """Add the time since the last mark to `phase`."""
        now = time.perf_counter()
        self.seconds[phase] += now - self._last
        self._last = now


@dataclass(frozen=True)
class Options:
    """How the user wants a model to run. A precision or size of None leaves the choice open."""

    gpu: int | None  # None is the CPU
    precision: Precision | None
    threads: int
    size: SizeOption
    progress: bool


class CompiledModel:
    """Weights and code. Running it does not change it, so threads and sessions can share it."""

    backend: str
    precision: Precision  # of the arithmetic really done

    def __init__(self, card: Card, options: Options) -> None:
        self.card, self.options = card, options
        self.device = "cpu" if options.gpu is None else f"cuda:{options.gpu}"  # as in PyTorch
        given = options.size or card.trained_size
        self.size = card.size or (None if given == ORIGINAL else given)
        self.max_batch = card.batch

    def input_shape(self, shape: Shape) -> Shape:
        """Return the shape at which to run a batch. By default, pad it to a fixed batch size."""
        return self.card.batch or shape[0], shape[1], shape[2]

    def close(self) -> None:
        """Release what the garbage collector would not. Existing sessions stay usable."""


Batch = NDArray[np.uint8]  # contiguous NHWC RGB
# Returns new NCHW logits, with any strides. It is called by one thread at a time, and never again
# once it has raised an exception.
HostSession = Callable[[Batch, PhaseTimer], Logits]


class HostModel(CompiledModel, ABC):
    """A model whose input and logits are in host memory. For device memory, see gpu/session.py."""

    uses_workers = False  # whether it runs on the pipeline's threads, and not on a library's
    concurrent = False  # whether sessions run at once; by default one already uses every thread
    needs_lasting_thread = False  # whether a fork is unsafe while a thread that ran it is ending

    @abstractmethod
    def new_session(self, size: Size, workers: Workers) -> HostSession:
        """Allocate what a call needs for images of one size."""
