"""The `torch` backend: the unfused network in plain FP32, which is the bench's baseline."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from pidnet_deploy.engines.artefact import Artefact
from pidnet_deploy.engines.base import Laps, Request
from pidnet_deploy.engines.host import HostEngine
from pidnet_deploy.errors import PidnetError, summary
from pidnet_deploy.kernels.reference import Logits
from pidnet_deploy.models.network import normalise

_settings = threading.Lock()


@contextmanager
def true_fp32(threads: int) -> Iterator[None]:
    """Turn TF32 off and set the thread count, then restore the application's own settings."""
    conv = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with _settings, torch.inference_mode():
        before = conv.fp32_precision, torch.get_num_threads()
        conv.fp32_precision = "ieee"
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            conv.fp32_precision = before[0]
            torch.set_num_threads(before[1])


class TorchEngine(HostEngine):
    """Runs a checkpoint as it was trained."""

    backend = "torch"
    precision = "fp32"

    def __init__(self, artefact: Artefact, request: Request) -> None:
        if request.gpu is not None and not torch.cuda.is_available():
            raise PidnetError(f"torch {torch.__version__} cannot use the GPU; install a CUDA build")
        super().__init__(replace(artefact.module.card, size=None, batch=None), request)
        self._model = artefact.module.to(self.device)

    def logits(self, batch: NDArray[np.uint8], laps: Laps) -> Logits:
        try:
            with true_fp32(self.workers.count):
                pixels = torch.tensor(batch, device=self.device)
                laps.mark("preprocess" if self.gpu is None else "transfers")
                x = self._finished(normalise(pixels, self.card))
                laps.mark("preprocess")
                x = self._finished(self._model(x))
                laps.mark("network")
                if self.gpu is not None:
                    x = x.cpu()
                    laps.mark("transfers")
        except torch.OutOfMemoryError as error:
            raise PidnetError(f"{self.device} is out of memory: {summary(error)}") from error
        return x.numpy()

    def _finished(self, x: torch.Tensor) -> torch.Tensor:
        if self.gpu is not None:
            torch.cuda.synchronize(self.gpu)
        return x
