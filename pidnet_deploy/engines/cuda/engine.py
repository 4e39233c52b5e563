"""The part of the `cuda` backend that needs a GPU: streams, the CUDA graph and timing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import triton
import triton.testing

from pidnet_deploy.card import Shape
from pidnet_deploy.engines.arrays import packed
from pidnet_deploy.engines.artefact import Artefact
from pidnet_deploy.engines.base import Request
from pidnet_deploy.engines.cuda.network import Network
from pidnet_deploy.engines.cuda.tuning import Tuner
from pidnet_deploy.engines.driver import Memory, Stream, open_gpu
from pidnet_deploy.engines.lowering.values import expect
from pidnet_deploy.engines.pipeline import Bound, GpuEngine
from pidnet_deploy.engines.torch_settings import plain_torch, require_cuda

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_TIMING_MS = 2


def _time(launch: Callable[[], None]) -> float:
    """Time a kernel inside a graph, where the cost of launching it from Python does not count."""
    torch.cuda.synchronize()  # the timer has a stream of its own, which must find the inputs ready
    return triton.testing.do_bench_cudagraph(launch, rep=_TIMING_MS, return_mode="min")


class CudaEngine(GpuEngine):
    """Replays the fused network as one CUDA graph, with its branches side by side."""

    backend = "cuda"
    pads_batches = False

    def __init__(self, artefact: Artefact, request: Request) -> None:
        require_cuda()
        expect(open_gpu(request.gpu or 0).capability >= (8, 0), "on a GPU from before Ampere")
        model, card = artefact.network
        expect(card.precision != "int8", "INT8")
        super().__init__(card, request)
        self.precision, self._progress = request.precision or "fp16", request.progress
        with plain_torch(self.gpu), self.hardware.current():
            self.network = Network(
                model.graph, len(card.classes), self.device, _DTYPES[self.precision]
            )
            torch.cuda.synchronize()  # our streams do not wait for the one that sent the weights
            # torch's own streams come from a pool that the application shares.
            self._branches = [Stream(self.hardware) for _ in range(max(self.network.streams))]
        versions = torch.__version__, triton.__version__, torch.backends.cudnn.version()
        self._tuner = Tuner(self.network, (self.hardware.name, versions), _time)

    def bind(self, shape: Shape, image: Memory, stream: Stream) -> Bound:
        on_device = partial(torch.cuda.device, self.gpu)
        self._tuner.compile_ahead(shape, self.workers.count, on_device, self._progress)
        choose = partial(self._tuner.choose, shape)
        with plain_torch(self.gpu):
            main, *others = (torch.cuda.ExternalStream(s.handle) for s in (stream, *self._branches))
            flat = torch.as_tensor(
                packed(image.address, (1, image.size), image), device=self.device
            )
            images = flat.view(*shape, 3)
            with torch.cuda.stream(main):
                self.network.run(images, choose)  # chooses, and sets up what a capture cannot
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=main, capture_error_mode="relaxed"):
                logits = self.network.run(images, choose, self._placer([main, *others]))
                for other in others:
                    main.wait_stream(other)

        def launch() -> None:
            with torch.cuda.stream(main):
                graph.replay()

        return Bound(launch, logits.data_ptr(), None, logits)

    def close(self) -> None:
        super().close()
        del self.network, self._tuner
        torch.cuda.empty_cache()

    def _placer(self, streams: list[torch.cuda.Stream]) -> Callable[[int], Any]:
        finished: list[torch.cuda.Event] = []

        @contextmanager
        def place(index: int) -> Iterator[None]:
            stream = streams[self.network.streams[index]]
            for earlier in self.network.needs[index]:  # a stream's first wait joins the capture
                if self.network.streams[earlier] != self.network.streams[index]:
                    stream.wait_event(finished[earlier])
            with torch.cuda.stream(stream):
                yield
            finished.append(stream.record_event())

        return place
