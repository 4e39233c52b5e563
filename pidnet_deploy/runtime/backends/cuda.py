"""The `cuda` backend: our own compiler's Triton kernels, and cuDNN, in one CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import triton

from pidnet_deploy.artifacts.card import Shape
from pidnet_deploy.compiler.cuda.network import Network
from pidnet_deploy.core.errors import UnsupportedError
from pidnet_deploy.runtime.base import Options
from pidnet_deploy.runtime.gpu.arrays import contiguous
from pidnet_deploy.runtime.gpu.driver import CaptureError, Memory, Stream, open_gpu
from pidnet_deploy.runtime.gpu.session import GpuModel, GpuSession
from pidnet_deploy.runtime.gpu.torch_graphs import capture, time_in_graph
from pidnet_deploy.runtime.gpu.tuning import Tuner
from pidnet_deploy.runtime.model_file import ModelFile
from pidnet_deploy.runtime.torch_settings import plain_torch, require_cuda, settings_lock

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class CudaModel(GpuModel):
    """The fused network, and the fastest kernel for each of its steps."""

    backend = "cuda"

    def __init__(self, file: ModelFile, options: Options) -> None:
        require_cuda()
        if open_gpu(options.gpu or 0).capability < (8, 0):
            raise UnsupportedError("this backend cannot run on a GPU from before Ampere")
        model, card = file.network
        if card.precision == "int8":
            raise UnsupportedError("this backend cannot run INT8")
        super().__init__(card, options)
        self.precision = options.precision or "fp16"
        with settings_lock, plain_torch(self.gpu.index), self.gpu.current():
            self.network = Network(model.graph, card, self.device, _DTYPES[self.precision])
            # Our streams do not wait for the one that sent the weights.
            torch.cuda.current_stream().synchronize()
            # torch's own streams come from a pool that the application shares.
            self.branches = [Stream(self.gpu) for _ in range(max(self.network.streams))]
        versions = torch.__version__, triton.__version__, torch.backends.cudnn.version()
        self.tuner = Tuner(self.network, (self.gpu.name, versions), time_in_graph)

    def input_shape(self, shape: Shape) -> Shape:
        return shape  # the kernels take any batch size

    def new_session(self, shape: Shape) -> GpuSession:
        on_device = partial(torch.cuda.device, self.gpu.index)
        self.tuner.compile_ahead(shape, self.options.threads, on_device, self.options.progress)
        with settings_lock, plain_torch(self.gpu.index):
            return CudaSession(self, shape)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def close(self) -> None:
        del self.network, self.tuner
        self.empty_cache()


class CudaSession(GpuSession):
    """Replays the network as one CUDA graph, in which its branches run in parallel."""

    def __init__(self, model: CudaModel, shape: Shape) -> None:
        super().__init__(model, shape)
        streams = [torch.cuda.ExternalStream(s.handle) for s in (self.stream, *model.branches)]
        images = _as_tensor(self.input, model.device).view(*shape, 3)
        logits = _as_tensor(self.logits, model.device).view(torch.float32)
        logits = logits.view(shape[0], *self.logits_shape)
        choose = partial(model.tuner.choose, shape)
        self._run = partial(model.network.run, images, choose, logits=logits)
        self._main, self._graph = streams[0], None
        with torch.cuda.stream(self._main):
            try:
                self._run()  # chooses the kernels, and sets up what a capture cannot
            finally:
                self.stream.wait()  # after an error, its buffers are freed
            try:
                run = partial(self._run, _stream_placer(model.network, streams))
                self._graph = capture(run, streams[1:])
            except CaptureError as error:
                error.warn()

    def launch(self) -> None:
        with torch.cuda.stream(self._main):
            if self._graph is None:
                with settings_lock, plain_torch(self._gpu.index):
                    self._run()
            else:
                self._graph.replay()


def _as_tensor(memory: Memory, device: str) -> torch.Tensor:
    return torch.as_tensor(contiguous(memory.address, (1, memory.size), memory), device=device)


def _stream_placer(network: Network, streams: Sequence[torch.cuda.Stream]) -> Callable[[int], Any]:
    """Return a context for each step, which puts it on its stream, after the steps it needs."""
    finished: list[torch.cuda.Event] = []

    @contextmanager
    def place(index: int) -> Iterator[None]:
        stream = streams[network.streams[index]]
        for earlier in network.needs[index]:
            if network.streams[earlier] != network.streams[index]:
                stream.wait_event(finished[earlier])
        with torch.cuda.stream(stream):
            yield
        finished.append(stream.record_event())

    return place
