"""The `native` backend: our own compiler's kernels, on the CPU."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pidnet_deploy.artifacts.card import Shape, Size
from pidnet_deploy.codegen.target import host
from pidnet_deploy.compiler.cpu.model import CpuModel
from pidnet_deploy.compiler.cpu.workspace import Workspace
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.reference import Logits
from pidnet_deploy.runtime.base import Batch, HostModel, HostSession, Options, PhaseTimer
from pidnet_deploy.runtime.model_file import ModelFile


class NativeModel(HostModel):
    """FP32 by Winograd's method, and INT8 by VNNI or AVX2, on x86 processors."""

    backend = "native"
    uses_workers = True

    def __init__(self, file: ModelFile, options: Options) -> None:
        self._new_workspace: Callable[[Size, int], Workspace]
        if file.kind == "CPU engine":
            engine = file.cpu_engine
            card, self._new_workspace = engine.card, lambda _, threads: engine.workspace(threads)
        else:
            model, card = file.network
            self.compiled = CpuModel(model.graph, card, host())
            self._new_workspace = partial(Workspace.of, self.compiled)
        super().__init__(card, options)
        self.precision = "int8" if card.precision == "int8" else "fp32"

    def input_shape(self, shape: Shape) -> Shape:
        return shape  # images run one at a time, so a batch needs no padding

    def new_session(self, size: Size, workers: Workers) -> HostSession:
        schedule, padded = self._new_workspace(size, workers.count)
        classes = len(self.card.classes)

        def run(batch: Batch, timer: PhaseTimer) -> Logits:
            logits = np.empty((len(batch), *padded.shape), np.float32)
            for image, out in zip(batch, logits, strict=True):
                schedule.run(image, workers)
                out[...] = padded  # whole rows are far quicker to copy
            return logits[..., :classes].transpose(0, 3, 1, 2)

        return run
