"""The CUDA driver, through cuda-bindings.

The driver API works with any CUDA release, and the primary context is the one that TensorRT,
torch and CuPy use, so memory is shared with them freely.
"""

import ctypes
import logging
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from pidnet_deploy.core.errors import PidnetError, require, summary

OUT_OF_MEMORY = "the GPU is out of memory; use a smaller size or batch, or free some"
FORKED = (
    "CUDA was started before this process was forked, and does not work after a fork;"
    ' start workers with multiprocessing\'s "spawn" method, or open the model only in the child'
)
_log = logging.getLogger(__name__)
_started_in = 0  # the process that initialised CUDA


class NoGpuError(PidnetError):
    """This machine has no usable NVIDIA GPU."""


class GpuMemoryError(PidnetError):
    """The GPU is out of memory."""


class CaptureError(PidnetError):
    """Work could not be recorded as a CUDA graph. Launching it directly may still succeed."""

    def warn(self) -> None:
        """Say that the network goes on without a graph."""
        _log.warning(
            "Capturing a CUDA graph failed (%s), so this input size runs without one, which is"
            " slower. A capture fails if another thread synchronises the whole GPU meanwhile",
            str(self),
        )


@cache
def api() -> Any:
    """Return `cuda.bindings.driver`."""
    return require("cuda.bindings.driver", "tensorrt")


def lost_in_fork() -> bool:
    """Say whether CUDA was initialised in a process from which this one was forked."""
    return _started_in not in (0, os.getpid())


def call(name: str, *args: Any) -> Any:
    """Call the driver, raise on failure, and return the call's one result or a list of them."""
    if lost_in_fork():
        raise PidnetError(FORKED)
    status, *results = getattr(api(), name)(*args)
    if status == api().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise GpuMemoryError(OUT_OF_MEMORY)
    if status != api().CUresult.CUDA_SUCCESS:
        raise PidnetError(f"{name} failed: {status.name}")
    return results[0] if len(results) == 1 else results


def count_gpus() -> int:
    """Count the GPUs, or raise NoGpuError with the reason why there are none."""
    global _started_in
    try:
        ctypes.CDLL("nvcuda.dll" if hasattr(ctypes, "WinDLL") else "libcuda.so.1")
    except OSError as error:
        raise NoGpuError("no NVIDIA GPU can be used here: there is no NVIDIA driver") from error
    api()
    try:
        call("cuInit", 0)
        _started_in = os.getpid()
        return int(call("cuDeviceGetCount"))
    except (PidnetError, RuntimeError) as error:
        raise NoGpuError(f"no NVIDIA GPU can be used here: {summary(error)}") from error


def cuda_version() -> tuple[int, int]:
    """Return the newest CUDA release that the driver supports."""
    major, rest = divmod(call("cuDriverGetVersion"), 1000)
    return major, rest // 10


def _relaxed() -> Any:
    return api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def begin_capture(stream: int) -> None:
    """Start to record a stream. Any thread, the garbage collector included, may still allocate."""
    call("cuStreamBeginCapture", stream, _relaxed())


def abandon_capture(stream: int) -> None:
    """End a stream's capture, if it is in one, and discard the graph."""
    status, graph = api().cuStreamEndCapture(stream)
    if status == api().CUresult.CUDA_SUCCESS:
        call("cuGraphDestroy", graph)


class Gpu:
    """One device. Its calls are made inside `with gpu.current()`."""

    def __init__(self, index: int) -> None:
        count = count_gpus()
        if index >= count:
            raise PidnetError(f"there is no GPU {index}: this machine has {count}, numbered from 0")
        self.index = index
        device = call("cuDeviceGet", index)
        self.name: str = call("cuDeviceGetName", 256, device).split(b"\0")[0].decode().strip()
        attributes = api().CUdevice_attribute
        self.capability: tuple[int, ...] = tuple(
            call("cuDeviceGetAttribute", attribute, device)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self._context = call("cuDevicePrimaryCtxRetain", device)  # kept for the process's life

    def describe(self) -> str:
        """Name the card and its architecture."""
        return f"{self.name} (SM {self.capability[0]}{self.capability[1]})"

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the calling thread's device, and restore the application's afterwards.

        In the relaxed mode, our allocations and waits do not break another thread's capture.
        """
        call("cuCtxPushCurrent", self._context)
        mode = call("cuThreadExchangeStreamCaptureMode", _relaxed())
        try:
            yield
        finally:
            api().cuThreadExchangeStreamCaptureMode(mode)
            call("cuCtxPopCurrent")

    def free_with(self, owner: object, destroy: str, handle: Any) -> None:
        """Pass `handle` to the driver's `destroy` once `owner` is gone."""
        weakref.finalize(owner, self._free, destroy, handle).atexit = False

    def _free(self, destroy: str, handle: Any) -> None:
        with suppress(PidnetError), self.current():  # a failed context has freed everything
            call(destroy, handle)

    def used_bytes(self) -> int:
        """Return the memory that all processes hold on this GPU."""
        with self.current():
            free, total = call("cuMemGetInfo")
        return int(total - free)


@cache
def open_gpu(index: int) -> Gpu:
    """Return the process's one handle to a device."""
    return Gpu(index)


class Memory:
    """Device memory, aligned to 256 bytes."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.gpu, self.size = gpu, size
        self.address = int(call("cuMemAlloc", size))
        gpu.free_with(self, "cuMemFree", self.address)


class Pinned:
    """Pinned host memory, which copies at the bus's speed. Kernels reach it at the same address."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.size = size
        flags = api().CU_MEMHOSTALLOC_PORTABLE | api().CU_MEMHOSTALLOC_DEVICEMAP
        self.address = int(call("cuMemHostAlloc", size, flags))
        gpu.free_with(self, "cuMemFreeHost", self.address)


class Stream:
    """A stream that does not wait for the default one."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        flags = api().CUstream_flags.CU_STREAM_NON_BLOCKING
        self.handle = int(call("cuStreamCreate", int(flags)))
        gpu.free_with(self, "cuStreamDestroy", self.handle)

    def wait(self) -> None:
        """Block until all of its work is done."""
        call("cuStreamSynchronize", self.handle)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` puts on this stream, and return a function that replays it."""
        try:
            begin_capture(self.handle)
            enqueue()
            graph = call("cuStreamEndCapture", self.handle)
        except BaseException as error:
            abandon_capture(self.handle)
            if isinstance(error, PidnetError):
                raise CaptureError(str(error)) from error
            raise
        try:
            executable = call("cuGraphInstantiate", graph, 0)
        finally:
            call("cuGraphDestroy", graph)

        def replay() -> None:
            call("cuGraphLaunch", executable, self.handle)

        self._gpu.free_with(replay, "cuGraphExecDestroy", executable)
        return replay
