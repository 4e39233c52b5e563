"""The part of the `cuda` backend that needs a GPU: streams, the CUDA graph and timing."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import triton

from pidnet_deploy.artifacts.card import Shape
from pidnet_deploy.compiler.cuda.network import Network
from pidnet_deploy.core.errors import UnsupportedError
from pidnet_deploy.runtime.artefact import Artefact
from pidnet_deploy.runtime.base import Request
from pidnet_deploy.runtime.gpu.arrays import packed
from pidnet_deploy.runtime.gpu.driver import CaptureError, Memory, Stream, open_gpu
from pidnet_deploy.runtime.gpu.pipeline import GpuEngine, NetworkBinding
from pidnet_deploy.runtime.gpu.torch_graphs import capture, time_in_graph
from pidnet_deploy.runtime.gpu.tuning import Tuner
from pidnet_deploy.runtime.torch_settings import plain_torch, require_cuda

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class CudaEngine(GpuEngine):
    """Replays the fused network as one CUDA graph, with its branches side by side."""

    backend = "cuda"
    pads_batches = False

    def __init__(self, artefact: Artefact, request: Request) -> None:
        require_cuda()
        if open_gpu(request.gpu or 0).capability < (8, 0):
            raise UnsupportedError("this backend needs an Ampere GPU, or a later one")
        model, card = artefact.network
        super().__init__(card, request)
        self.precision, self._progress = request.precision or "fp16", request.progress
        with plain_torch(self.gpu), self.hardware.current():
            self.network = Network(model.graph, card, self.device, _DTYPES[self.precision])
            # Our streams do not wait for the one that sent the weights.
            torch.cuda.current_stream().synchronize()
            # torch's own streams come from a pool that the application shares.
            self._branches = [Stream(self.hardware) for _ in range(max(self.network.streams))]
        versions = torch.__version__, triton.__version__, torch.backends.cudnn.version()
        self._tuner = Tuner(self.network, (self.hardware.name, versions), time_in_graph)

    def bind(self, shape: Shape, image: Memory, stream: Stream) -> NetworkBinding:
        on_device = partial(torch.cuda.device, self.gpu)
        self._tuner.compile_ahead(shape, self.workers.count, on_device, self._progress)
        choose = partial(self._tuner.choose, shape)
        size = shape[0], len(self.card.classes), *self.card.logits_size(shape[1:])
        output = Memory(self.hardware, 4 * math.prod(size))
        with plain_torch(self.gpu):
            main, *others = (torch.cuda.ExternalStream(s.handle) for s in (stream, *self._branches))
            images = self._as_tensor(image).view(*shape, 3)
            logits = self._as_tensor(output).view(torch.float32).view(size)
            run = partial(self.network.run, images, choose, logits=logits)
            graph = None
            with torch.cuda.stream(main):
                try:
                    run()  # chooses, and sets up what a capture cannot
                finally:
                    stream.wait()  # after an error, its buffers are freed
                try:
                    graph = capture(partial(run, self._placer([main, *others])), others)
                except CaptureError as error:
                    error.warn()
        gpu = self.gpu

        def launch() -> None:
            with torch.cuda.stream(main):
                if graph is None:
                    with plain_torch(gpu):
                        run()
                else:
                    graph.replay()

        return NetworkBinding(launch, output.address, None, output)

    def close(self) -> None:
        super().close()
        del self.network, self._tuner
        with self.hardware.current():
            torch.cuda.empty_cache()

    def free_idle_memory(self) -> None:
        super().free_idle_memory()
        with self.hardware.current():
            torch.cuda.empty_cache()

    def _as_tensor(self, memory: Memory) -> torch.Tensor:
        flat = packed(memory.address, (1, memory.size), memory)
        return torch.as_tensor(flat, device=self.device)

    def _placer(self, streams: list[torch.cuda.Stream]) -> Callable[[int], Any]:
        finished: list[torch.cuda.Event] = []

        @contextmanager
        def place(index: int) -> Iterator[None]:
            stream = streams[self.network.streams[index]]
            for earlier in self.network.needs[index]:
                if self.network.streams[earlier] != self.network.streams[index]:
                    stream.wait_event(finished[earlier])
            with torch.cuda.stream(stream):
                yield
            finished.append(stream.record_event())

        return place
