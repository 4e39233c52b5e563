"""The `torch` backend: the unfused network in plain FP32, which is the bench's baseline."""

import torch
from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.reference import Logits
from pidnet_deploy.models.network import normalise
from pidnet_deploy.runtime.base import Batch, HostModel, HostSession, Options, PhaseTimer
from pidnet_deploy.runtime.model_file import ModelFile
from pidnet_deploy.runtime.torch_settings import plain_torch, require_cuda, settings_lock


class TorchModel(HostModel):
    """Runs a checkpoint as it was trained."""

    backend = "torch"
    precision = "fp32"
    needs_lasting_thread = True  # as a thread ends, MKL takes a lock that a child would inherit

    def __init__(self, file: ModelFile, options: Options) -> None:
        if options.gpu is not None:
            require_cuda()
        with settings_lock, plain_torch(options.gpu):
            super().__init__(replace(file.module.card.exported(None), batch=None), options)
            self._module = file.module.to(self.device)

    def new_session(self, size: Size, workers: Workers) -> HostSession:
        return self._run  # torch allocates as it goes

    def _run(self, batch: Batch, timer: PhaseTimer) -> Logits:
        gpu = self.options.gpu
        with settings_lock, plain_torch(gpu, self.options.threads):
            pixels = torch.tensor(batch, device=self.device)
            timer.mark("preprocess" if gpu is None else "transfers")
            x = self._synchronised(normalise(pixels, self.card))
            timer.mark("preprocess")
            x = self._synchronised(self._module(x))
            timer.mark("network")
            if gpu is not None:
                x = x.cpu()
                timer.mark("transfers")
        return x.numpy()

    def _synchronised(self, x: torch.Tensor) -> torch.Tensor:
        if self.options.gpu is not None:
            torch.cuda.current_stream(self.options.gpu).synchronize()
        return x
