"""The pipeline for models in device memory: upload, resize, network, mask and download."""

import gc
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from pidnet_deploy.artifacts.card import Shape
from pidnet_deploy.core.errors import CheckError
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.frames import Frame
from pidnet_deploy.imaging.images import Mask, Pixels
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.reference import NOT_FINITE, Logits
from pidnet_deploy.runtime.base import Phase, PhaseTimer
from pidnet_deploy.runtime.gpu.allocator import Allocator
from pidnet_deploy.runtime.gpu.arrays import GpuArray, contiguous, gpu_image
from pidnet_deploy.runtime.gpu.driver import GpuMemoryError, Stream, api, call, lost_in_fork
from pidnet_deploy.runtime.gpu.kernels import Kernels
from pidnet_deploy.runtime.gpu.session import GpuModel, GpuSession
from pidnet_deploy.runtime.pipeline import Output, Pending, Pipeline, Request, SessionPool

_KEPT_SESSIONS = 6
_BYTES_PER_THREAD = 2**20
_MOST_COPY_THREADS = 4
T = TypeVar("T")
Mark = Callable[[Phase], None]  # ends a phase, if the call is being timed


class GpuPipeline(Pipeline[GpuModel]):
    """Moves only uint8 images and masks over the bus."""

    max_in_flight = 3  # one batch uploading, one computing and one downloading

    def __init__(self, model: GpuModel) -> None:
        super().__init__(model)
        self._gpu = model.gpu
        with self._gpu.current():
            self._kernels = Kernels(self._gpu)
        self._allocator = Allocator(self._gpu)
        self.workers = Workers(min(model.options.threads, _MOST_COPY_THREADS))
        self.sessions: SessionPool[Shape, GpuSession] = SessionPool(_KEPT_SESSIONS)

    def accept_gpu_array(self, image: Any, is_yuv: bool) -> GpuArray:
        return gpu_image(image, self._gpu, is_yuv)

    def buffer(self, shape: tuple[int, ...]) -> Pixels:
        return self._allocator.host_array(shape)

    def snapshot(self, frame: Frame, batched: bool) -> Frame:
        if not frame.on_gpu:
            return frame.with_planes(self._copy_to_pinned)
        if not batched:
            return frame  # `submit` has read it by the time it returns
        return self._with_memory_retry(self._copy_on_device, frame)

    def decode(self, frame: Frame, logits: Logits, placement: Placement) -> Any:
        mask = super().decode(frame, logits, placement)
        return self._with_memory_retry(self._upload_mask, mask) if frame.on_gpu else mask

    def segment(self, request: Request, timer: PhaseTimer | None) -> list[Output]:
        return self._with_memory_retry(self._enqueue, request, timer, False).result()

    def submit(self, request: Request, streaming: bool) -> Pending:
        on_gpu = any(frame.on_gpu for frame in request.frames)
        return self._with_memory_retry(self._enqueue, request, None, on_gpu)

    def repeat_network(self, request: Request, count: int) -> float:
        self.segment(request, None)  # which leaves the image in a session's input
        with self._gpu.current():
            session = self.sessions.take(self.input_shape(request), self.model.new_session)
            start = time.perf_counter()
            try:
                for _ in range(count):
                    session.launch()
            finally:
                session.stream.wait()
            seconds = time.perf_counter() - start
            self.sessions.put(session.shape, session)
        return seconds

    def close(self) -> None:
        if not lost_in_fork():
            with self._gpu.current():
                self.sessions.clear(close=True)
                self._allocator.free_idle()
                self.model.close()
        self.workers.close()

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

    def _enqueue(self, request: Request, timer: PhaseTimer | None, wait_for_input: bool) -> Pending:
        session = self.sessions.take(self.input_shape(request), self.model.new_session)
        items = [*enumerate(zip(request.frames, request.placements, strict=True))]

        def mark(phase: Phase) -> None:
            if timer:
                session.stream.wait()
                timer.mark(phase)

        try:
            session.not_finite.value = 0
            inputs = [self._enqueue_input(session, n, *item, mark) for n, item in items]
            call("cuEventRecord", session.event, session.stream.handle)
            session.launch()
            mark("network")
            outputs = [
                Output(
                    self._enqueue_mask(session, n, *item, mark) if request.masks else None,
                    self._enqueue_logits(session, n, on_host=not request.masks),
                    item[1],
                )
                for n, item in items
            ]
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

        def result() -> list[Output]:
            if not finish():
                raise CheckError(NOT_FINITE)
            return outputs

        return Pending(result, finish)

    def _copy_to_pinned(self, image: Pixels) -> Pixels:
        """Copy on several threads, because one would be slower than the bus."""
        pinned = self.buffer(image.shape)

        def copy(part: int, parts: int) -> None:
            rows = slice(len(image) * part // parts, len(image) * (part + 1) // parts)
            pinned[rows] = image[rows]

        self.workers.run(copy, image.size // _BYTES_PER_THREAD)
        return pinned

    def _copy_on_device(self, frame: Frame) -> Frame:
        stream, copy = Stream(self._gpu), self._allocator.gpu_array((*frame.size, 3))
        if frame.planes[0].stream:
            call("cuStreamSynchronize", frame.planes[0].stream)
        self._kernels.preprocess(stream, frame, Placement.fit(frame.size, None), copy.address)
        stream.wait()
        return Frame.of(copy)

    def _upload_mask(self, mask: Mask) -> GpuArray:
        stream, copy = Stream(self._gpu), self._allocator.gpu_array(mask.shape)
        call("cuMemcpyHtoDAsync", copy.address, mask.ctypes.data, mask.size, stream.handle)
        stream.wait()
        return copy

    def _enqueue_input(
        self, session: GpuSession, index: int, frame: Frame, placement: Placement, mark: Mark
    ) -> object:
        """Enqueue a frame's upload and resize. Return what must stay alive until they are done."""
        stream, target = (
            session.stream,
            session.input.address + index * 3 * math.prod(placement.input),
        )
        if not frame.on_gpu:
            direct = frame.format == "rgb" and frame.size == placement.input
            total = sum(plane.size for plane in frame.planes)
            address = target if direct else session.scratch("image", total)

            def upload(plane: Pixels) -> GpuArray:
                nonlocal address
                if not (plane.flags.c_contiguous and self._allocator.is_pinned(plane)):
                    plane = self._copy_to_pinned(plane)
                call("cuMemcpyHtoDAsync", address, plane.ctypes.data, plane.size, stream.handle)
                address += plane.size
                return contiguous(address - plane.size, plane.shape, plane)

            frame = frame.with_planes(upload)
            mark("transfers")
            if direct:
                return frame
        elif frame.planes[0].stream:
            call("cuEventRecord", session.event, frame.planes[0].stream)
            call("cuStreamWaitEvent", stream.handle, session.event, 0)
        self._kernels.preprocess(stream, frame, placement, target)
        mark("preprocess")
        return frame

    def _enqueue_logits(self, session: GpuSession, index: int, on_host: bool) -> Any:
        """Enqueue a copy of one image's logits, which stays on the device if it may."""
        shape, stream = session.logits_shape, session.stream.handle
        size = 4 * math.prod(shape)
        source = session.logits.address + index * size
        if not on_host and (kept := self._allocator.gpu_logits(shape)):
            call("cuMemcpyDtoDAsync", kept.memory.address, source, size, stream)
            return kept
        logits = self._allocator.host_array((size,))
        call("cuMemcpyDtoHAsync", logits.ctypes.data, source, size, stream)
        return logits.view(np.float32).reshape(shape)

    def _enqueue_mask(
        self, session: GpuSession, index: int, frame: Frame, placement: Placement, mark: Mark
    ) -> Any:
        """Enqueue the mask, and its copy to the host unless the image was on the GPU."""
        size, stream, shape = frame.size, session.stream, session.logits_shape
        logits = session.logits.address + index * 4 * math.prod(shape)
        winners = session.scratch("winners", math.prod(shape[1:]))
        self._kernels.winners(stream, logits, shape, winners, session.flag.address)
        decode = partial(self._kernels.mask, stream, logits, winners, shape)
        pixels = math.prod(size)
        if frame.on_gpu:
            result = self._allocator.gpu_array(size)
            decode(result.address, placement, self.card.align_corners)
            mark("mask")
            return result
        if session.mask and size == placement.input:
            address = session.mask.address + index * pixels
        else:
            address = session.scratch("mask", pixels)
            decode(address, placement, self.card.align_corners)
        mark("mask")
        mask = self._allocator.host_array(size)
        call("cuMemcpyDtoHAsync", mask.ctypes.data, address, pixels, stream.handle)
        mark("transfers")
        return mask
