"""The measurements that benchmarks.gpu runs, one to a process."""

import itertools
import os
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from benchmarks import gpu_peers, peers
from pidnet_deploy import Segmenter, build_engine, export_onnx, load_model
from pidnet_deploy.engines.base import Laps
from pidnet_deploy.engines.driver import open_gpu
from pidnet_deploy.engines.torch_settings import plain_torch
from pidnet_deploy.evaluation.footprint import footprint
from pidnet_deploy.evaluation.machine import this_machine
from pidnet_deploy.evaluation.timing import measure
from pidnet_deploy.files import write_bytes
from pidnet_deploy.images import to_pixels
from pidnet_deploy.kernels import reference
from pidnet_deploy.models.fusion import fuse


class Stage:
    """One model, at one size, on the street frame."""

    def __init__(self, variant: str, size: str) -> None:
        data = Path(os.environ["PIDNET_TEST_DATA"])
        self.variant, self.size = variant, tuple(map(int, size.split("x")))
        self.weights = str(data / "reference" / "camvid_s.pt") if variant == "s" else "random"
        frame = to_pixels(data / "frames" / "street_1024x2048.jpg")
        self.frame = np.ascontiguousarray(reference.resize(frame, self.size))
        self.options = {"model": self.weights, "variant": variant, "device": "cuda"}
        self.expected = Segmenter(**self.options, backend="torch").predict(self.frame).mask
        self.figures: dict[str, Any] = {"random_weights": self.weights == "random"}

    def record(self, **figures: Any) -> None:
        """Keep figures at once, in case a later step crashes."""
        self.figures |= figures | {"versions": this_machine("cuda").versions}
        write_bytes(Path(os.environ["PIDNET_FIGURES"]), msgspec.json.encode(self.figures))

    def agreement(self, mask: np.ndarray) -> float:
        return float((mask == self.expected).mean())

    def ours(self) -> None:
        """Measure the `cuda` backend in FP16, and the paper's protocol beside it."""
        start = time.perf_counter()
        segmenter = Segmenter(**self.options, backend="cuda")
        mask = segmenter.predict(self.frame).mask
        self.record(start_s=time.perf_counter() - start, agreement=self.agreement(mask))
        pinned = segmenter.buffer(*self.size)
        pinned[...] = self.frame
        calls = {"host": self.frame, "pinned": pinned, "gpu": torch.tensor(self.frame).cuda()}
        latencies = measure({k: partial(segmenter.predict, x) for k, x in calls.items()}, 0.5)
        segmenter.predict(self.frame, laps=(laps := Laps()))
        self.record(latency_ms=latencies, phases_ms={k: 1e3 * s for k, s in laps.seconds.items()})

        engine = segmenter._engine
        lane = engine._idle[-1]
        with engine.hardware.current():
            self.record(network_ms=back_to_back(lane.network.launch), kernels_us=profile(lane))
        for count in (50, 2000):
            start = time.perf_counter()
            deque(segmenter.stream(itertools.repeat(self.frame, count)), 0)
        self.record(stream_fps=count / (time.perf_counter() - start))

        with plain_torch(0):  # network alone, BN fused, batch 1, FP32
            fused = fuse(load_model(self.weights, self.variant)).cuda()
            x = torch.randn(1, 3, *self.size, device="cuda")
            self.record(papers_protocol_eager_fps=1000 / back_to_back(partial(fused, x)))
        self.record(warm_process=footprint(self.frame, self.options | {"backend": "cuda"}))

    def batch(self) -> None:
        segmenter = Segmenter(**self.options, backend="cuda")
        run = partial(segmenter.predict_batch, [self.frame] * 8)
        self.record(agreement=self.agreement(run()[-1].mask), latency_ms=measure({"8": run}, 1))

    def peers(self) -> None:
        """Time every pipeline that runs here in turns. Each round adds one more."""
        model = self.weights, self.variant
        card = replace(load_model(*model).card, size=self.size, batch=1, precision="fp16")
        with tempfile.TemporaryDirectory() as folder:
            half = Path(folder, "half.onnx")

            def plain() -> Path:
                return half if half.exists() else gpu_peers.plain_onnx(*model, self.size, half)

            def our_plan() -> peers.Segment:
                onnx = Path(folder, "ours.onnx")
                export_onnx(
                    self.weights, onnx, variant=self.variant, size=self.size, output="logits"
                )
                return peers.Ours(model=build_engine(onnx, precision="fp16"))

            openers: dict[str, Callable[[], peers.Segment]] = {
                "ours, cuda, FP16": lambda: peers.Ours(**self.options, backend="cuda"),
                "the authors' way, FP32": lambda: peers.torch_stock(*model, "cuda"),
                "torch.compile, FP16": lambda: gpu_peers.torch_compiled(*model, self.size),
                "ours, tensorrt, FP16": our_plan,
                "TensorRT, usual, FP16": lambda: gpu_peers.tensorrt_usual(
                    plain(), card, open_gpu(0)
                ),
                "ONNX Runtime CUDA, stock, FP16": lambda: gpu_peers.onnxruntime_cuda(plain()),
            }
            running, agreement, failed = {}, {}, {}
            for name, opener in openers.items():
                try:
                    segment = opener()
                    agreement[name] = self.agreement(segment(self.frame))
                except Exception as error:  # a peer that is missing here must not stop the others
                    traceback.print_exc()
                    failed[name] = f"{type(error).__name__}: {error}"[:500]
                    self.record(not_run=failed)
                    continue
                running[name] = partial(segment, self.frame)
                self.record(latency_ms=measure(running, 0.5), agreement=agreement)


def back_to_back(launch: Callable[[], object], count: int = 100) -> float:
    """Return the milliseconds of one launch among many, with no transfers and no waits between."""
    for _ in range(2):  # the first pass warms up
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            launch()
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / count


def profile(lane: Any) -> list[tuple[str, float, float]]:
    """Return each kernel of one replay, with its start and its length."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        lane.network.launch()
        torch.cuda.synchronize()
    kernels = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    zero = min((event.time_range.start for event in kernels), default=0)
    return [
        (e.name[:40], round(e.time_range.start - zero, 1), round(e.time_range.elapsed_us(), 1))
        for e in kernels
    ]


if __name__ == "__main__":
    getattr(Stage(*sys.argv[2:]), sys.argv[1])()
