"""The path around a network on the GPU: upload, resize, network, mask and download."""

import ctypes
import gc
import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pidnet_deploy.artifacts.card import Card, Shape, Size
from pidnet_deploy.core.errors import CheckError
from pidnet_deploy.imaging.images import Mask, Pixels, to_pixels
from pidnet_deploy.imaging.reference import NOT_FINITE, Logits
from pidnet_deploy.runtime.base import Engine, Phase, PhaseTimer, Request
from pidnet_deploy.runtime.gpu.arrays import GpuArray, gpu_image, packed
from pidnet_deploy.runtime.gpu.driver import (
    Gpu,
    GpuMemoryError,
    Memory,
    Pinned,
    Stream,
    api,
    call,
    open_gpu,
)
from pidnet_deploy.runtime.gpu.launch import Kernels
from pidnet_deploy.runtime.gpu.pool import Pool

_IDLE_LANES = 6
_BYTES_A_THREAD = 2**20
_MOST_COPIERS = 4
T = TypeVar("T")


class NetworkBinding(NamedTuple):
    """A network, tied to one input buffer and one stream."""

    launch: Callable[[], None]
    logits: int  # the address of its contiguous FP32 NCHW output
    mask: int | None  # the address of its own mask, where it computes one
    owner: object  # keeps that memory alive


class Lane:
    """All that one call needs for one input shape. Calls in different lanes overlap."""

    def __init__(
        self, gpu: Gpu, shape: Shape, bind: Callable[[Shape, Memory, Stream], NetworkBinding]
    ) -> None:
        self.shape = shape
        self.stream = Stream(gpu)
        self.input = Memory(gpu, 3 * math.prod(shape))
        call("cuMemsetD8Async", self.input.address, 0, self.input.size, self.stream.handle)
        self.stream.wait()  # if `bind` fails, the input is freed
        self.network = bind(shape, self.input, self.stream)
        self.flag = Pinned(gpu, 4)
        self.failed = ctypes.c_int.from_address(self.flag.address)
        self.event = call("cuEventCreate", int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
        gpu.free_with(self, "cuEventDestroy", self.event)
        self._gpu = gpu
        self._scratch: dict[str, Memory] = {}

    def scratch(self, purpose: str, size: int) -> int:
        """Return the address of a buffer that only grows."""
        if purpose not in self._scratch or self._scratch[purpose].size < size:
            self.stream.wait()  # queued work may still use the old one
            self._scratch[purpose] = Memory(self._gpu, size)
        return self._scratch[purpose].address


class GpuEngine(Engine):
    """Moves only uint8 over the bus. A backend supplies `bind`."""

    depth = 3  # one call uploading, one computing and one downloading

    def __init__(self, card: Card, request: Request) -> None:
        super().__init__(card, request)
        self.hardware = open_gpu(request.gpu or 0)
        with self.hardware.current():
            self._kernels = Kernels(self.hardware)
        self._pool = Pool(self.hardware)
        self._idle: list[Lane] = []  # the most recently used comes last
        self._lanes = threading.Lock()

    @abstractmethod
    def bind(self, shape: Shape, image: Memory, stream: Stream) -> NetworkBinding:
        """Prepare the network to read contiguous uint8 NHWC RGB from `image`."""

    def accept(self, image: Any) -> Any:
        if hasattr(image, "__cuda_array_interface__"):
            return gpu_image(image, self.hardware)
        return to_pixels(image)

    def buffer(self, size: Size) -> Pixels:
        return self._pool.host_array((*size, 3))

    def hold(self, image: Any, batched: bool) -> Any:
        if not isinstance(image, GpuArray):
            return self._stage(image)
        if not batched:
            return image  # `begin` reads it at once
        return self._retry_with_more_memory(partial(self._copy_on_device, image))

    def segment(
        self, images: Sequence[Any], bgr: bool, timer: PhaseTimer | None = None
    ) -> list[Mask]:
        return self._start(images, bgr, timer, release=False)()

    def scores(self, image: Any, bgr: bool) -> Logits:
        return self._start([image], bgr, None, release=False, drain=self._download_logits)()[0]

    def begin(self, images: Sequence[Any], bgr: bool) -> Callable[[], list[Mask]]:
        return self._start(
            images, bgr, None, release=any(isinstance(image, GpuArray) for image in images)
        )

    def close(self) -> None:
        with self.hardware.current():
            self._idle.clear()
            self._pool.release()
        super().close()

    def free_idle_memory(self) -> None:
        """Return to the driver all that no call is using."""
        with self.hardware.current(), self._lanes:
            self._idle.clear()
            self._pool.release()
            gc.collect()  # a failed attempt's traceback may still hold its buffers

    def _retry_with_more_memory(self, attempt: Callable[[], T]) -> T:
        with suppress(GpuMemoryError):
            return attempt()
        self.free_idle_memory()
        return attempt()

    def _start(
        self,
        images: Sequence[Any],
        bgr: bool,
        timer: PhaseTimer | None,
        *,
        release: bool,
        drain: Callable[..., Any] | None = None,
    ) -> Callable[[], list[Any]]:
        enqueue = partial(self._enqueue, images, bgr, timer, release, drain or self._drain)
        return self._retry_with_more_memory(enqueue)

    def _enqueue(
        self,
        images: Sequence[Any],
        bgr: bool,
        timer: PhaseTimer | None,
        release: bool,
        drain: Callable[..., Any],
    ) -> Callable[[], list[Any]]:
        with self.hardware.current():
            lane = self._take_lane(self.input_shape(images))

            def mark(phase: Phase) -> None:
                if timer:
                    lane.stream.wait()
                    timer.mark(phase)

            try:
                lane.failed.value = 0
                sources = [self._feed(lane, *slot, bgr, mark) for slot in enumerate(images)]
                call("cuEventRecord", lane.event, lane.stream.handle)
                lane.network.launch()
                mark("network")
                masks = [drain(lane, *slot, mark) for slot in enumerate(images)]
                if release:  # the owner may overwrite its array as soon as this returns
                    call("cuEventSynchronize", lane.event)
            except BaseException:
                api().cuStreamSynchronize(lane.stream.handle)  # before its memory is freed
                raise

        def finish() -> list[Any]:
            with self.hardware.current():
                lane.stream.wait()
                sources.clear()
                failed = lane.failed.value
                with self._lanes:
                    self._idle.append(lane)
                    del self._idle[:-_IDLE_LANES]
            if failed:
                raise CheckError(NOT_FINITE)
            return masks

        return finish

    def _take_lane(self, shape: Shape) -> Lane:
        with self._lanes:  # also keeps two threads from capturing graphs at once
            for index in reversed(range(len(self._idle))):
                if self._idle[index].shape == shape:
                    return self._idle.pop(index)
            return Lane(self.hardware, shape, self.bind)

    def _stage(self, image: Pixels) -> Pixels:
        """Copy an image to pinned memory. One thread's copy would be slower than the bus."""
        staged = self.buffer(image.shape[:2])

        def copy(part: int, parts: int) -> None:
            rows = slice(len(image) * part // parts, len(image) * (part + 1) // parts)
            staged[rows] = image[rows]

        self.workers.run(copy, min(image.size // _BYTES_A_THREAD, _MOST_COPIERS))
        return staged

    def _copy_on_device(self, image: GpuArray) -> GpuArray:
        with self.hardware.current():
            stream, copy = Stream(self.hardware), self._pool.gpu_array(image.shape)
            if image.stream:
                call("cuStreamSynchronize", image.stream)
            self._kernels.resize(stream, image, False, copy.address, _size(image))
            stream.wait()
        return copy

    def _feed(
        self, lane: Lane, slot: int, image: Any, bgr: bool, mark: Callable[[Phase], None]
    ) -> object:
        """Queue an image's way into the input, and return what must live until that is done."""
        size, stream = lane.shape[1:], lane.stream
        target = lane.input.address + slot * 3 * math.prod(size)
        if not isinstance(image, GpuArray):
            host = image if self._pool.holds(image) else self._stage(image)
            direct = not bgr and _size(image) == size
            address = target if direct else lane.scratch("image", host.size)
            call("cuMemcpyHtoDAsync", address, host.ctypes.data, host.size, stream.handle)
            mark("transfers")
            if direct:
                return host
            image = packed(address, host.shape, host)
        elif image.stream:
            call("cuEventRecord", lane.event, image.stream)
            call("cuStreamWaitEvent", stream.handle, lane.event, 0)
        self._kernels.resize(stream, image, bgr, target, size)
        mark("preprocess")
        return image

    def _download_logits(self, lane: Lane, *unused: object) -> Logits:
        shape = (len(self.card.classes), *self.card.logits_size(lane.shape[1:]))
        logits = self._pool.host_array((4 * math.prod(shape),))
        target, source = logits.ctypes.data, lane.network.logits
        call("cuMemcpyDtoHAsync", target, source, logits.size, lane.stream.handle)
        return logits.view(np.float32).reshape(shape)

    def _drain(self, lane: Lane, slot: int, image: Any, mark: Callable[[Phase], None]) -> Any:
        """Enqueue the mask, and its copy to the host unless the image was on the GPU."""
        size, stream, network = _size(image), lane.stream, lane.network
        shape = (len(self.card.classes), *self.card.logits_size(lane.shape[1:]))
        logits = network.logits + slot * 4 * math.prod(shape)
        winners = lane.scratch("winners", math.prod(shape[1:]))
        self._kernels.winners(stream, logits, shape, winners, lane.flag.address)
        pixels = math.prod(size)
        if isinstance(image, GpuArray):
            result = self._pool.gpu_array(size)
            self._kernels.mask(stream, logits, winners, shape, result.address, size)
            mark("mask")
            return result
        if network.mask is not None and size == lane.shape[1:]:
            address = network.mask + slot * pixels
        else:
            address = lane.scratch("mask", pixels)
            self._kernels.mask(stream, logits, winners, shape, address, size)
        mark("mask")
        mask = self._pool.host_array(size)
        call("cuMemcpyDtoHAsync", mask.ctypes.data, address, pixels, stream.handle)
        mark("transfers")
        return mask


def _size(image: GpuArray | np.ndarray[Any, Any]) -> Size:
    return image.shape[0], image.shape[1]
