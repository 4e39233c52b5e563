"""The `torch` backend: the unfused network in plain FP32, which is the bench's baseline."""

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from pidnet_deploy.imaging.reference import Logits
from pidnet_deploy.models.network import normalise
from pidnet_deploy.runtime.artefact import Artefact
from pidnet_deploy.runtime.base import PhaseTimer, Request
from pidnet_deploy.runtime.host import HostEngine
from pidnet_deploy.runtime.torch_settings import plain_torch, require_cuda


class TorchEngine(HostEngine):
    """Runs a checkpoint as it was trained."""

    backend = "torch"
    precision = "fp32"

    def __init__(self, artefact: Artefact, request: Request) -> None:
        if request.gpu is not None:
            require_cuda()
        super().__init__(replace(artefact.module.card, size=None, batch=None), request)
        with plain_torch(self.gpu):
            self._model = artefact.module.to(self.device)

    def logits(self, batch: NDArray[np.uint8], timer: PhaseTimer) -> Logits:
        with plain_torch(self.gpu, self.workers.count):
            pixels = torch.tensor(batch, device=self.device)
            timer.mark("preprocess" if self.gpu is None else "transfers")
            x = self._finished(normalise(pixels, self.card))
            timer.mark("preprocess")
            x = self._finished(self._model(x))
            timer.mark("network")
            if self.gpu is not None:
                x = x.cpu()
                timer.mark("transfers")
        return x.numpy()

    def _finished(self, x: torch.Tensor) -> torch.Tensor:
        if self.gpu is not None:
            torch.cuda.current_stream(self.gpu).synchronize()
        return x
