"""The pipelines that users would otherwise write, each from a uint8 image to a mask.

Every function takes the file that it runs, and imports only what it needs, so that its memory and
start-up time can be measured in a new process.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pidnet_deploy.core.errors import require

Segment = Callable[[np.ndarray], np.ndarray]
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


def stock(network: Callable[[np.ndarray], Any]) -> Segment:
    """Put a network between NumPy's normalisation and torch's upsampling and argmax."""
    import torch

    @torch.inference_mode()
    def segment(image: np.ndarray) -> np.ndarray:
        x = (image.astype(np.float32) / 255 - MEAN) / STD
        logits = torch.as_tensor(network(np.ascontiguousarray(x.transpose(2, 0, 1)[None])))
        return upsample(logits, image.shape[:2]).argmax(1)[0].cpu().numpy()

    return segment


def upsample(logits: Any, size: tuple[int, ...]) -> Any:
    from torch.nn import functional

    if tuple(logits.shape[2:]) == tuple(size):
        return logits
    return functional.interpolate(logits, size, mode="bilinear", align_corners=True)


def torch_stock(weights: str, variant: str, device: str = "cpu") -> Segment:
    import torch

    from pidnet_deploy import load_model

    model = load_model(weights, variant).to(device)
    return stock(lambda x: model(torch.from_numpy(x).to(device)))


def whole_pipeline(model: Any, dtype: Any = None, with_logits: bool = False) -> Any:
    """Return a module from uint8 NHWC images to uint8 masks, and if asked the small logits too."""
    import torch

    class Pipeline(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model
            self.register_buffer("mean", torch.tensor(255 * MEAN).view(1, 3, 1, 1))
            self.register_buffer("std", torch.tensor(255 * STD).view(1, 3, 1, 1))

        def forward(self, image: torch.Tensor) -> Any:
            x = (image.permute(0, 3, 1, 2).to(self.mean.dtype) - self.mean) / self.std
            mask = upsample(logits := self.model(x), image.shape[1:3]).argmax(1).to(torch.uint8)
            return (mask, logits) if with_logits else mask

    return Pipeline().eval().to(dtype)


def torch_compiled(weights: str, variant: str) -> Segment:
    """Compile the whole pipeline: channels last, with the weights frozen and pre-packed."""
    import torch

    from pidnet_deploy import load_model

    pipeline = whole_pipeline(load_model(weights, variant)).to(memory_format=torch.channels_last)
    require("torch._inductor.config", "dev").freezing = True
    torch._dynamo.reset()
    compiled = torch.compile(pipeline, dynamic=False)
    return torch.no_grad()(lambda image: compiled(torch.tensor(image)[None])[0].numpy())


def onnxruntime_stock(file: str) -> Segment:
    session = require("onnxruntime", "dev").InferenceSession(
        file, providers=["CPUExecutionProvider"]
    )
    return stock(lambda x: session.run(None, {session.get_inputs()[0].name: x})[0])


class OpenVino:
    """A graph with uint8 in and the mask out. With no `precision`, OpenVINO picks its own."""

    def __init__(self, file: str, precision: str | None = None) -> None:
        self._runtime, self._file = require("openvino", "dev"), file
        self._settings = {"INFERENCE_PRECISION_HINT": precision} if precision else {}
        compiled = self._runtime.Core().compile_model(file, "CPU", self._settings)
        self.precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        self._request = compiled.create_infer_request()
        self._queue: Any = None

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return self._request.infer([image[None]], share_inputs=True)[0][0]

    def stream(self, images: Iterable[np.ndarray]) -> None:
        """Run as OpenVINO advises for throughput."""
        if self._queue is None:
            settings = self._settings | {"PERFORMANCE_HINT": "THROUGHPUT"}
            compiled = self._runtime.Core().compile_model(self._file, "CPU", settings)
            self._queue = self._runtime.AsyncInferQueue(compiled)
            self._queue.set_callback(lambda request, _: request.get_output_tensor().data.copy())
        for image in images:
            self._queue.start_async([image[None]], share_inputs=True)
        self._queue.wait_all()


class Ours:
    def __init__(self, **options: Any) -> None:
        from pidnet_deploy import Segmenter

        self.segmenter = Segmenter(**options)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return self.segmenter.predict(image).mask

    def stream(self, images: Iterable[np.ndarray]) -> None:
        for _ in self.segmenter.stream(images):
            pass
