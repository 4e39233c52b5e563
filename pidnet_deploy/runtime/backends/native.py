"""The `native` backend: our own compiler's kernels, on the CPU."""

import numpy as np

from pidnet_deploy.artifacts.card import Shape, Size
from pidnet_deploy.compiler.cpu.model import CpuModel
from pidnet_deploy.compiler.cpu.target import host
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
        model, card = file.network
        super().__init__(card, options)
        self.precision = "int8" if card.precision == "int8" else "fp32"
        self.compiled = CpuModel(model.graph, card, host())

    def input_shape(self, shape: Shape) -> Shape:
        return shape  # images run one at a time, so a batch needs no padding

    def new_session(self, size: Size, workers: Workers) -> HostSession:
        workspace = Workspace(self.compiled, size, workers.count)
        classes, padded = len(self.card.classes), self.compiled.steps[-1].output.type.channels
        shape = *self.card.logits_size(size), padded  # whole rows are far quicker to copy

        def run(batch: Batch, timer: PhaseTimer) -> Logits:
            logits = np.empty((len(batch), *shape), np.float32)
            for image, out in zip(batch, logits, strict=True):
                out[...] = workspace.run(image, workers)
            return logits[..., :classes].transpose(0, 3, 1, 2)

        return run
