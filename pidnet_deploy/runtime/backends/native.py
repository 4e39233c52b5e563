"""The engine around the compiled program."""

import copy
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Card, Size
from pidnet_deploy.compiler.cpu.model import CpuModel
from pidnet_deploy.compiler.cpu.target import host
from pidnet_deploy.compiler.cpu.workspace import Workspace
from pidnet_deploy.imaging.images import Mask, Pixels
from pidnet_deploy.imaging.reference import Logits
from pidnet_deploy.runtime.artefact import Artefact
from pidnet_deploy.runtime.base import PhaseTimer, Request
from pidnet_deploy.runtime.host import HostEngine

_KEPT_SIZES = 4
_KEPT_PIXELS = 2**23  # of the sizes that are kept beside the latest
_MOST_PIXELS_IN_HALVES = 2**22  # larger frames gain little, and each half needs their memory


class NativeEngine(HostEngine):
    """FP32 by Winograd's method, and INT8 by VNNI, on x86 processors."""

    backend = "native"
    pads_batches = False
    depth = 4  # for each half of the threads, one frame and the next

    def __init__(self, artefact: Artefact, request: Request) -> None:
        model, card = artefact.network
        self._model = CpuModel(model.graph, card, host())
        self.precision = "int8" if card.precision == "int8" else "fp32"
        self._start(card, request)
        # A copy shares the weights and the code, and gets threads and memory of its own.
        self._halves = [copy.copy(self) for _ in range(0 if request.threads % 2 else 2)]
        for half in self._halves:
            half._start(card, replace(request, threads=request.threads // 2))
        self._turns = itertools.cycle(self._halves)

    def _start(self, card: Card, request: Request) -> None:
        super().__init__(card, request)
        self._workspaces: dict[Size, Workspace] = {}  # the most recently used comes last
        self._turn = threading.Lock()  # one call already uses every thread

    def begin_next(self, images: Sequence[Pixels], bgr: bool) -> Callable[[], list[Mask]]:
        """Threads that share a frame wait for each other at every step. Two frames wait less."""
        small = math.prod(self.input_shape(images)[1:]) <= _MOST_PIXELS_IN_HALVES
        return (next(self._turns) if small and self._halves else self).begin(images, bgr)

    def close(self) -> None:
        for engine in (*self._halves, self):
            HostEngine.close(engine)

    def logits(self, batch: NDArray[np.uint8], timer: PhaseTimer) -> Logits:
        size = batch.shape[1], batch.shape[2]
        logits = np.empty(
            (len(batch), *self.card.logits_size(size), len(self.card.classes)), np.float32
        )
        with self._turn:
            workspace = self._workspace(size)
            for image, out in zip(batch, logits, strict=True):
                out[...] = workspace.run(image, self.workers)
        return logits.transpose(0, 3, 1, 2)

    def _workspace(self, size: Size) -> Workspace:
        kept = self._workspaces
        workspace = kept.pop(size, None)
        while len(kept) >= _KEPT_SIZES or sum(h * w for h, w in kept) > _KEPT_PIXELS:
            del kept[next(iter(kept))]
        kept[size] = workspace or Workspace(self._model, size, self.workers.count)
        return kept[size]
