"""What a backend implements when its input and logits are in device memory."""

import ctypes
import math
from abc import ABC, abstractmethod

from pidnet_deploy.artifacts.card import Card, Shape
from pidnet_deploy.runtime.base import CompiledModel, Options
from pidnet_deploy.runtime.gpu.driver import Memory, Pinned, Stream, api, call, open_gpu


class GpuModel(CompiledModel, ABC):
    """A model on one GPU. Its methods are called with that GPU current."""

    def __init__(self, card: Card, options: Options) -> None:
        super().__init__(card, options)
        self.gpu = open_gpu(options.gpu or 0)

    @abstractmethod
    def new_session(self, shape: Shape) -> "GpuSession":
        """Allocate what a call needs for one input shape."""

    def empty_cache(self) -> None:
        """Return to the driver the memory that the backend's library has cached."""


class GpuSession(ABC):
    """The stream and buffers of one call. Calls in different sessions overlap."""

    mask: Memory | None = None  # where the network computes its own

    def __init__(self, model: GpuModel, shape: Shape) -> None:
        self._gpu = gpu = model.gpu
        self.shape = shape
        self.logits_shape = len(model.card.classes), *model.card.logits_size(shape[1:])
        self.stream = Stream(gpu)
        self.input = Memory(gpu, 3 * math.prod(shape))  # uint8 NHWC RGB
        self.logits = Memory(gpu, 4 * shape[0] * math.prod(self.logits_shape))  # FP32 NCHW
        self.flag = Pinned(gpu, 4)  # which a kernel sets if a logit is not finite
        self.not_finite = ctypes.c_int.from_address(self.flag.address)
        self.event = call("cuEventCreate", int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
        gpu.free_with(self, "cuEventDestroy", self.event)
        self._scratch: dict[str, Memory] = {}
        call("cuMemsetD8Async", self.input.address, 0, self.input.size, self.stream.handle)
        self.stream.wait()  # if the backend now fails, the input is freed

    @abstractmethod
    def launch(self) -> None:
        """Enqueue the network on the stream, from `input` to `logits`."""

    def scratch(self, purpose: str, size: int) -> int:
        """Return the address of a buffer that only grows."""
        if purpose not in self._scratch or self._scratch[purpose].size < size:
            self.stream.wait()  # queued work may still use the old one
            self._scratch[purpose] = Memory(self._gpu, size)
        return self._scratch[purpose].address
