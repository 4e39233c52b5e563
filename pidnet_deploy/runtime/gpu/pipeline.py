"""The pipeline for models in device memory: upload, resize, network, mask and download."""

import gc
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from pidnet_deploy.artifacts.card import Shape, Size
from pidnet_deploy.core.errors import CheckError
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.images import Mask, Pixels, to_pixels
from pidnet_deploy.imaging.reference import NOT_FINITE, Logits
from pidnet_deploy.runtime.base import Phase, PhaseTimer
from pidnet_deploy.runtime.gpu.allocator import Allocator
from pidnet_deploy.runtime.gpu.arrays import GpuArray, contiguous, gpu_image
from pidnet_deploy.runtime.gpu.driver import GpuMemoryError, Stream, api, call, lost_in_fork
from pidnet_deploy.runtime.gpu.kernels import Kernels
from pidnet_deploy.runtime.gpu.session import GpuModel, GpuSession
from pidnet_deploy.runtime.pipeline import Pending, Pipeline, SessionPool

_KEPT_SESSIONS = 6
_BYTES_PER_THREAD = 2**20
_MOST_COPY_THREADS = 4
T = TypeVar("T")
Mark = Callable[[Phase], None]  # ends a phase, if the call is being timed
EnqueueOutput = Callable[[GpuSession, int, Any, Mark], Any]  # given an image and its batch index


class GpuPipeline(Pipeline[GpuModel]):
    """Moves only uint8 images and masks over the bus."""

    max_in_flight = 3  # one batch uploading, one computing and one downloading

    def __init__(self, model: GpuModel) -> None:
        super().__init__(model)
        self._gpu = model.gpu
        with self._gpu.current():
            self._kernels = Kernels(self._gpu)
        self._allocator = Allocator(self._gpu)
        self._workers = Workers(min(model.options.threads, _MOST_COPY_THREADS))
        self.sessions: SessionPool[Shape, GpuSession] = SessionPool(_KEPT_SESSIONS)

    def accept(self, image: Any) -> Any:
        if hasattr(image, "__cuda_array_interface__"):
            return gpu_image(image, self._gpu)
        return to_pixels(image)

    def buffer(self, size: Size) -> Pixels:
        return self._allocator.host_array((*size, 3))

    def snapshot(self, image: Any, batched: bool) -> Any:
        if not isinstance(image, GpuArray):
            return self._copy_to_pinned(image)
        if not batched:
            return image  # `submit` has read it by the time it returns
        return self._with_memory_retry(self._copy_on_device, image)

    def segment(self, images: Sequence[Any], bgr: bool, timer: PhaseTimer | None) -> list[Mask]:
        enqueue = partial(self._enqueue, timer=timer)
        return self._with_memory_retry(enqueue, images, bgr, self._enqueue_mask).result()

    def submit(self, images: Sequence[Any], bgr: bool, streaming: bool) -> Pending:
        on_gpu = any(isinstance(image, GpuArray) for image in images)
        enqueue = partial(self._enqueue, wait_for_input=on_gpu)
        return self._with_memory_retry(enqueue, images, bgr, self._enqueue_mask)

    def logits(self, image: Any, bgr: bool) -> Logits:
        pending = self._with_memory_retry(self._enqueue, [image], bgr, self._enqueue_logits)
        return pending.result()[0]

    def close(self) -> None:
        if not lost_in_fork():
            with self._gpu.current():
                self.sessions.clear(close=True)
                self._allocator.free_idle()
                self.model.close()
        self._workers.close()

    def _with_memory_retry(self, attempt: Callable[..., T], *arguments: Any) -> T:
        """Make a call. If the GPU runs out of memory, free all that is idle and try once more."""
        with self._gpu.current():
            with suppress(GpuMemoryError):
                return attempt(*arguments)
            self.sessions.clear()
            self._allocator.free_idle()
            gc.collect()  # the failed attempt's traceback may still hold its buffers
            self.model.empty_cache()
            return attempt(*arguments)

    def _enqueue(
        self,
        images: Sequence[Any],
        bgr: bool,
        enqueue_output: EnqueueOutput,
        timer: PhaseTimer | None = None,
        wait_for_input: bool = False,
    ) -> Pending:
        session = self.sessions.take(self.input_shape(images), self.model.new_session)

        def mark(phase: Phase) -> None:
            if timer:
                session.stream.wait()
                timer.mark(phase)

        try:
            session.not_finite.value = 0
            inputs = [self._enqueue_input(session, *item, bgr, mark) for item in enumerate(images)]
            call("cuEventRecord", session.event, session.stream.handle)
            session.launch()
            mark("network")
            outputs = [enqueue_output(session, *item, mark) for item in enumerate(images)]
            if wait_for_input:  # the owner may overwrite its array as soon as this returns
                call("cuEventSynchronize", session.event)
        except BaseException:
            api().cuStreamSynchronize(session.stream.handle)  # before its memory is freed
            raise

        def finish() -> bool:
            """Wait until the GPU is done with the buffers. Say whether all logits were finite."""
            with self._gpu.current():
                session.stream.wait()
                inputs.clear()
                finite = not session.not_finite.value
                self.sessions.put(session.shape, session)
            return finite

        def result() -> list[Any]:
            if not finish():
                raise CheckError(NOT_FINITE)
            return outputs

        return Pending(result, finish)

    def _copy_to_pinned(self, image: Pixels) -> Pixels:
        """Copy on several threads, because one would be slower than the bus."""
        pinned = self.buffer(image.shape[:2])

        def copy(part: int, parts: int) -> None:
            rows = slice(len(image) * part // parts, len(image) * (part + 1) // parts)
            pinned[rows] = image[rows]

        self._workers.run(copy, image.size // _BYTES_PER_THREAD)
        return pinned

    def _copy_on_device(self, image: GpuArray) -> GpuArray:
        stream, copy = Stream(self._gpu), self._allocator.gpu_array(image.shape)
        if image.stream:
            call("cuStreamSynchronize", image.stream)
        self._kernels.resize(stream, image, False, copy.address, (image.shape[0], image.shape[1]))
        stream.wait()
        return copy

    def _enqueue_input(
        self, session: GpuSession, index: int, image: Any, bgr: bool, mark: Mark
    ) -> object:
        """Enqueue an image's upload and resize. Return what must stay alive until they are done."""
        size, stream = session.shape[1:], session.stream
        target = session.input.address + index * 3 * math.prod(size)
        if not isinstance(image, GpuArray):
            host = image if self._allocator.is_pinned(image) else self._copy_to_pinned(image)
            direct = not bgr and image.shape[:2] == size
            address = target if direct else session.scratch("image", host.size)
            call("cuMemcpyHtoDAsync", address, host.ctypes.data, host.size, stream.handle)
            mark("transfers")
            if direct:
                return host
            image = contiguous(address, host.shape, host)
        elif image.stream:
            call("cuEventRecord", session.event, image.stream)
            call("cuStreamWaitEvent", stream.handle, session.event, 0)
        self._kernels.resize(stream, image, bgr, target, size)
        mark("preprocess")
        return image

    def _enqueue_logits(self, session: GpuSession, *unused: object) -> Logits:
        """Enqueue the copy of the first image's logits to the host."""
        logits = self._allocator.host_array((4 * math.prod(session.logits_shape),))
        target, source = logits.ctypes.data, session.logits.address
        call("cuMemcpyDtoHAsync", target, source, logits.size, session.stream.handle)
        return logits.view(np.float32).reshape(session.logits_shape)

    def _enqueue_mask(self, session: GpuSession, index: int, image: Any, mark: Mark) -> Any:
        """Enqueue the mask, and its copy to the host unless the image was on the GPU."""
        size, stream, shape = image.shape[:2], session.stream, session.logits_shape
        logits = session.logits.address + index * 4 * math.prod(shape)
        winners = session.scratch("winners", math.prod(shape[1:]))
        self._kernels.winners(stream, logits, shape, winners, session.flag.address)
        decode = partial(self._kernels.mask, stream, logits, winners, shape)
        pixels = math.prod(size)
        if isinstance(image, GpuArray):
            result = self._allocator.gpu_array(size)
            decode(result.address, size, self.card.align_corners)
            mark("mask")
            return result
        if session.mask and size == session.shape[1:]:
            address = session.mask.address + index * pixels
        else:
            address = session.scratch("mask", pixels)
            decode(address, size, self.card.align_corners)
        mark("mask")
        mask = self._allocator.host_array(size)
        call("cuMemcpyDtoHAsync", mask.ctypes.data, address, pixels, stream.handle)
        mark("transfers")
        return mask
