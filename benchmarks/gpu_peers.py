"""The GPU pipelines that users would otherwise write, from a host image to a host mask."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.peers import Segment, stock, whole_pipeline
from pidnet_deploy import load_model
from pidnet_deploy.artifacts.card import Card, Size
from pidnet_deploy.core.errors import require
from pidnet_deploy.export import plan_builder as builder
from pidnet_deploy.runtime.gpu import trt
from pidnet_deploy.runtime.gpu.driver import Gpu


def torch_compiled(weights: str, variant: str, size: Size, mode: str, device: str) -> Segment:
    """FP16, channels last, CUDA graphs, pinned uint8 transfers and an on-device argmax."""
    pipeline = whole_pipeline(load_model(weights, variant), torch.float16).to(device)
    compiled = torch.compile(pipeline.to(memory_format=torch.channels_last), mode=mode)
    staged = torch.empty(1, *size, 3, dtype=torch.uint8, pin_memory=device != "cpu")
    mask = torch.empty(1, *size, dtype=torch.uint8, pin_memory=device != "cpu")

    @torch.no_grad()
    def segment(image: np.ndarray) -> np.ndarray:
        staged[0].copy_(torch.from_numpy(image))
        mask.copy_(compiled(staged.to(device, non_blocking=True)), non_blocking=True)
        torch.cuda.synchronize()
        return mask[0].numpy()

    return segment


def plain_onnx(weights: str, variant: str, size: Size, file: Path) -> Path:
    """Export the usual way: normalised FP32 in, FP16 inside, FP32 logits out."""

    class Half(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = load_model(weights, variant).half()

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.model(x.half()).float()

    names = {"input_names": ["x"], "output_names": ["y"], "external_data": False, "verbose": False}
    torch.onnx.export(Half().eval(), (torch.zeros(1, 3, *size),), file, opset_version=18, **names)
    return file


def has_onnxruntime_cuda() -> bool:
    if not find_spec("onnxruntime"):
        return False
    return "CUDAExecutionProvider" in require("onnxruntime", "gpu").get_available_providers()


def onnxruntime_cuda(file: Path) -> Segment:
    session = require("onnxruntime", "gpu").InferenceSession(
        file, providers=["CUDAExecutionProvider"]
    )
    if "CUDAExecutionProvider" not in session.get_providers():
        raise RuntimeError("this ONNX Runtime has no CUDA provider")
    return stock(lambda x: torch.from_numpy(session.run(None, {"x": x})[0]).cuda())


def tensorrt_plan(file: Path, card: Card, gpu: Gpu | None) -> tuple[trt.Library, bytes]:
    library = trt.library(trt.installed()[0])
    settings = builder.Settings(gpu, ((1, 1, 1),) * 3, None, None, (), False)
    return library, builder.serialise(library, file.read_bytes(), card, settings)


def tensorrt_usual(file: Path, card: Card, gpu: Gpu) -> Segment:
    """Normalise on the host, upload floats, and finish the logits with torch on the device."""
    library, plan = tensorrt_plan(file, card, gpu)
    engine = library.module.Runtime(library.logger).deserialize_cuda_engine(plan)
    context, stream = engine.create_execution_context(), torch.cuda.Stream()
    x, y = (torch.empty(*engine.get_tensor_shape(name), device="cuda") for name in "xy")
    context.set_tensor_address("x", x.data_ptr())
    context.set_tensor_address("y", y.data_ptr())

    def network(normalised: np.ndarray) -> Any:
        with torch.cuda.stream(stream):
            x.copy_(torch.from_numpy(normalised))
            if not context.execute_async_v3(stream.cuda_stream):
                raise library.failure("TensorRT failed")
        stream.synchronize()
        return y

    return stock(network)
