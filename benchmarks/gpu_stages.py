"""The measurements that benchmarks.gpu runs, one to a process."""

import itertools
import logging
import os
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from benchmarks import gpu_peers, peers
from benchmarks.gpu_headline import AUTHORS, OURS, compiled
from pidnet_deploy import CheckError, Segmenter, build_engine, export_onnx, load_model
from pidnet_deploy.artifacts.card import PACKAGED_FAST
from pidnet_deploy.core.files import write_bytes
from pidnet_deploy.evaluation.machine import this_machine
from pidnet_deploy.evaluation.memory import measure_memory
from pidnet_deploy.evaluation.timing import measure
from pidnet_deploy.imaging import reference
from pidnet_deploy.imaging.images import to_pixels
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models.architecture import CUSTOM
from pidnet_deploy.models.fusion import fuse
from pidnet_deploy.runtime.base import PhaseTimer
from pidnet_deploy.runtime.gpu.arrays import GpuArray, contiguous
from pidnet_deploy.runtime.gpu.driver import Memory, Stream, call, open_gpu
from pidnet_deploy.runtime.torch_settings import cudnn_benchmark

TORCH_DEVICE = "cuda"  # of the reference and the peers
_LEAST_AGREEMENT = 0.995  # of FP16's masks with FP32's, for trained weights
_MOST_LOGIT_ERROR = 5e-2  # root mean square, relative; as for an FP16 export
_STREAMED_FRAMES = 2000
_SECONDS = 0.5  # for each contender


class Stage:
    """One model at one size, on the `cuda` backend in FP16. Nothing is timed unless it is right."""

    def __init__(self, variant: str, size: str) -> None:
        self.variant, self.size = variant, tuple(map(int, size.split("x")))
        trained, self.frame = "camvid", street_scene(self.size)
        if data := os.environ.get("PIDNET_TEST_DATA"):
            trained = str(Path(data, "reference", "camvid_s.pt"))
            frame = to_pixels(Path(data, "frames", "street_1024x2048.jpg"))
            self.frame = np.ascontiguousarray(reference.resize(frame, self.size))
        self.weights = trained if variant == "s" else "random"
        if variant == PACKAGED_FAST:  # named weights, in place of a variant
            self.weights, self.variant = variant, CUSTOM
        self.model = {"model": self.weights, "variant": self.variant, "size": self.size}
        self.options = self.model | {"backend": "cuda", "device": "cuda"}
        self.figures: dict[str, Any] = {}
        self.record(weights=Path(self.weights).name, frame="photograph" if data else "drawn")

        # Such as that of a failed capture, which would explain a slow figure.
        logging.getLogger("pidnet_deploy.runtime.gpu.driver").addFilter(self._keep_warning)
        self.exact = Segmenter(**self.model, backend="torch", device=TORCH_DEVICE)
        self.expected = self.exact.predict(self.frame).mask
        start = time.perf_counter()
        self.ours = Segmenter(**self.options, progress=True)
        found, expected = self.ours.logits(self.frame), self.exact.logits(self.frame)
        error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
        self.record(start_s=time.perf_counter() - start, logit_error=error)
        if not error <= _MOST_LOGIT_ERROR:
            raise CheckError(f"our logits differ from PyTorch's by {error:.2g} of their size")

    def record(self, **figures: Any) -> None:
        """Keep figures at once, in case a later step crashes."""
        self.figures |= figures | {"versions": this_machine("cuda").versions}
        write_bytes(Path(os.environ["PIDNET_FIGURES"]), msgspec.json.encode(self.figures))

    def _keep_warning(self, warning: logging.LogRecord) -> bool:
        self.record(warning=warning.getMessage())
        return True

    def sources(self) -> dict[str, Any]:
        """Return the frame in each kind of memory."""
        pinned = self.ours.buffer(*self.size)
        pinned[...] = self.frame
        return {"host": self.frame, "pinned": pinned, "gpu": upload(self.frame)}

    def check(self) -> None:
        """Compare our masks with PyTorch FP32's, for each way of calling that is timed later."""
        agreement = {}
        for name, source in self.sources().items():
            agreement[name] = share_alike(self.ours.predict(source).mask, self.expected)
        # Frames that differ, so that a mask from another frame's buffers is seen.
        frames = [np.roll(self.frame, n * self.size[1] // 8, 1) for n in range(8)]
        masks = [result.mask for result in self.ours.stream(frames)]
        expected = (self.exact.predict(frame).mask for frame in frames)
        agreement["stream"] = min(map(share_alike, masks, expected))
        self.record(agreement=agreement)
        if wrong := [name for name, share in agreement.items() if share < _LEAST_AGREEMENT]:
            raise CheckError(f"our masks differ from PyTorch's for: {', '.join(wrong)}")

    def headline(self) -> None:
        """Time our pipeline, and then the authors' and the protocol of their paper."""
        sources, ours = self.sources(), self.ours
        with open_gpu(0).current():
            self.record(network_ms=back_to_back(self.launch_network()))
        rates = {}
        for name, source in sources.items():
            for count in (_STREAMED_FRAMES // 20, _STREAMED_FRAMES):  # the first warms up
                start = time.perf_counter()
                deque(ours.stream(itertools.repeat(source, count)), 0)
            rates[name] = count / (time.perf_counter() - start)
            self.record(stream_fps=rates)
        latencies = measure({k: partial(ours.predict, x) for k, x in sources.items()}, _SECONDS)
        ours.predict(self.frame, timer=(timer := PhaseTimer()))
        self.record(latency_ms=latencies, phases_ms={k: 1e3 * s for k, s in timer.seconds.items()})

        model = self.weights, self.variant
        self.compare({AUTHORS: lambda: peers.torch_stock(*model, TORCH_DEVICE)})
        with cudnn_benchmark(), torch.no_grad():  # the network alone, BN fused, batch 1
            fused = fuse(load_model(*model)).to(TORCH_DEVICE)
            x = torch.randn(1, 3, *self.size, device=TORCH_DEVICE)
            self.record(papers_protocol_eager_fps=1000 / back_to_back(partial(fused, x)))

    def torch_compile(self, mode: str = "reduce-overhead") -> None:
        arguments = self.weights, self.variant, self.size, mode, TORCH_DEVICE
        self.compare({compiled(mode): lambda: gpu_peers.torch_compiled(*arguments)})

    def max_autotune(self) -> None:
        self.torch_compile("max-autotune")

    def runtimes(self) -> None:
        """Time TensorRT and ONNX Runtime's CUDA provider, as far as they are installed."""
        model = self.weights, self.variant
        card = replace(load_model(*model).card, size=self.size, batch=1, precision="fp16")
        with tempfile.TemporaryDirectory() as folder:
            plain = cache(partial(gpu_peers.plain_onnx, *model, self.size, Path(folder, "16.onnx")))

            def our_plan(output: str) -> peers.Segment:
                file = Path(folder, f"{output}.onnx")
                export_onnx(self.weights, file, variant=self.variant, size=self.size)
                return peers.Ours(model=build_engine(file, precision="fp16", output=output))

            openers: dict[str, Callable[[], peers.Segment]] = {}
            if find_spec("tensorrt") or find_spec("tensorrt_rtx"):
                openers["ours, tensorrt, FP16"] = partial(our_plan, "logits")
                openers["ours, tensorrt, FP16, --output mask"] = partial(our_plan, "mask")
                openers["TensorRT, usual, FP16"] = lambda: gpu_peers.tensorrt_usual(
                    plain(), card, open_gpu(0)
                )
            if gpu_peers.has_onnxruntime_cuda():
                openers["ONNX Runtime CUDA, stock, FP16"] = lambda: gpu_peers.onnxruntime_cuda(
                    plain()
                )
            self.record(installed=list(openers))
            self.compare(openers)

    def batch(self) -> None:
        run = partial(self.ours.predict_batch, [self.frame] * 8)
        if (share := share_alike(run()[-1].mask, self.expected)) < _LEAST_AGREEMENT:
            raise CheckError(f"only {share:.2%} of a batch's last mask is as PyTorch's")
        self.record(agreement=share, latency_ms=measure({"8": run}, 2 * _SECONDS))

    def profile(self) -> None:
        """Measure a new process, and last each kernel: the profiler slows all that follows it."""
        self.record(warm_process=measure_memory(self.frame, self.options))
        with open_gpu(0).current():
            self.record(kernels_us=profile(self.launch_network()))

    def launch_network(self) -> Callable[[], None]:
        """Return the function that enqueues the network alone."""
        return self.ours._pipeline.sessions.idle[-1][1].launch

    def compare(self, openers: dict[str, Callable[[], peers.Segment]]) -> None:
        """Time peers in turns with ours. Each round adds one, and a failure stops no other.

        As in the authors' evaluation, peers have `cudnn.benchmark` on, and TF32 on for convs.
        """
        running = {OURS: partial(self.ours.predict, self.frame)}
        agreement, failed = {}, {}
        for name, opener in openers.items():
            with cudnn_benchmark():
                try:
                    segment = opener()
                    for _ in range(3):  # torch.compile records its graph on a later call
                        agreement[name] = share_alike(segment(self.frame), self.expected)
                except Exception as error:
                    traceback.print_exc()
                    failed[name] = f"{type(error).__name__}: {error}"[:500]
                    self.record(failed=failed)
                    continue
                running[name] = partial(segment, self.frame)
                self.record(in_turns_ms=measure(running, _SECONDS), peer_agreement=agreement)
        if failed:
            raise CheckError(f"these did not run: {'; '.join(failed)}")


def upload(image: np.ndarray) -> GpuArray:
    with (gpu := open_gpu(0)).current():
        memory, stream = Memory(gpu, image.size), Stream(gpu)
        call("cuMemcpyHtoDAsync", memory.address, image.ctypes.data, image.size, stream.handle)
        stream.wait()
    return contiguous(memory.address, image.shape, memory)


def share_alike(mask: Any, expected: np.ndarray) -> float:
    """Return the share of pixels on which a mask, on the host or the GPU, is as expected."""
    if isinstance(mask, GpuArray):
        mask = torch.as_tensor(mask, device=TORCH_DEVICE).cpu().numpy()
    return float((mask == expected).mean())


def back_to_back(launch: Callable[[], object], count: int = 100) -> float:
    """Return the milliseconds of one launch among many, with no transfers and no waits between."""
    for _ in range(2):  # the first pass warms up
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            launch()
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / count


def profile(launch: Callable[[], None]) -> list[tuple[str, float, float]]:
    """Return each kernel of one replay, with its start and its length."""
    with torch.profiler.profile() as profiler:
        launch()
        torch.cuda.synchronize()
    kernels = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    zero = min((event.time_range.start for event in kernels), default=0)
    return [
        (e.name[:40], round(e.time_range.start - zero, 1), round(e.time_range.elapsed_us(), 1))
        for e in kernels
    ]


if __name__ == "__main__":
    getattr(Stage(*sys.argv[2:]), sys.argv[1])()
