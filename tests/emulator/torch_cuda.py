"""torch's streams, events and graphs, played by the emulated driver, for the `cuda` backend.

Tensors stay on the CPU. Each step enqueues a marker in place of its kernel, and the last one has
ONNX Runtime compute the logits. This tests our streams, captures and tuning against the driver's
rules, and nothing about torch or the kernels, which test_triton.py covers.
"""

import ctypes
import functools
import threading
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import torch

from pidnet_deploy.artifacts.onnx_file import IR_VERSION, OPSET
from pidnet_deploy.compiler.cuda.network import Network
from pidnet_deploy.compiler.cuda.steps import GpuStep
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.runtime.backends import cuda as backend
from pidnet_deploy.runtime.gpu import driver
from tests.emulator.standin import HOST_FUNCTION, launch_on_host

_thread = threading.local()
_marker = HOST_FUNCTION(lambda _: None)
_as_tensor = torch.as_tensor


@contextmanager
def _as_torch():
    """torch makes the context current by itself, and raises RuntimeError."""
    driver.call("cuCtxPushCurrent", driver.open_gpu(0)._context)
    try:
        yield
    except PidnetError as error:
        raise RuntimeError(f"CUDA error: {error}") from None
    finally:
        driver.call("cuCtxPopCurrent")


def call(name, *arguments):
    with _as_torch():
        return driver.call(name, *arguments)


class Event:
    def __init__(self, enable_timing=False):
        self.handle = call("cuEventCreate", 0)

    def record(self, stream=None):
        call("cuEventRecord", self.handle, (stream or current_stream()).cuda_stream)
        self._time = time.perf_counter()

    def synchronize(self):
        call("cuEventSynchronize", self.handle)

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


class Stream:
    device = "cpu"

    def __init__(self, handle=None):
        self.cuda_stream = int(call("cuStreamCreate", 1)) if handle is None else handle

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        call("cuStreamWaitEvent", self.cuda_stream, event.handle, 0)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        call("cuStreamSynchronize", self.cuda_stream)


def current_stream(device=None):
    return getattr(_thread, "stream", None) or Stream(0)


class StreamContext:
    def __init__(self, stream):
        self._stream = stream

    def __enter__(self):
        self._before, _thread.stream = current_stream(), self._stream

    def __exit__(self, *exception):
        _thread.stream = self._before


class Graph:
    def capture_begin(self, capture_error_mode="global", **unused):
        modes = driver.api().CUstreamCaptureMode
        mode = getattr(modes, f"CU_STREAM_CAPTURE_MODE_{capture_error_mode.upper()}")
        call("cuStreamBeginCapture", current_stream().cuda_stream, mode)

    def capture_end(self):
        self._graph = call("cuStreamEndCapture", current_stream().cuda_stream)

    def replay(self):
        call("cuGraphLaunch", int(self._graph), current_stream().cuda_stream)


def as_tensor(data, device=None):
    if not hasattr(data, "__cuda_array_interface__"):
        return _as_tensor(data, device=device)
    block = (ctypes.c_ubyte * int(np.prod(data.shape))).from_address(data.address)
    block.owner = data
    return torch.frombuffer(block, dtype=torch.uint8).view(data.shape)


def network_on_the_cpu(graph, card, device, dtype):
    network = Network(graph, card, "cpu", dtype)
    opset = onnx.helper.make_opsetid("", OPSET)
    model = onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[opset])
    session = onnxruntime.InferenceSession(model.SerializeToString())

    @functools.lru_cache(1)  # tuning repeats one input
    def logits(pixels, shape):
        batch = session.get_inputs()[0].shape[0]  # which the backend need not fill
        filled = (batch if isinstance(batch, int) else shape[0], *shape[1:])
        images = np.resize(np.frombuffer(pixels, np.uint8), filled)
        return session.run(None, {"image": images})[0][: shape[0]]

    @functools.cache
    def writer(source, shape, target):
        @HOST_FUNCTION
        def write(_):
            values = logits(ctypes.string_at(source, int(np.prod(shape))), shape)
            ctypes.memmove(target, values.ctypes.data, values.nbytes)

        return write

    def last_step(tile, maps, shape):
        image, output = maps[network._image], maps[network.steps[-1].output]
        enqueue(writer(image.data_ptr(), tuple(image.shape), output.data_ptr()))

    network.steps[-1].run = last_step
    return network


def enqueue(function=_marker):
    with _as_torch():
        launch_on_host(current_stream().cuda_stream, function)
    return torch.empty(0)


def install(monkeypatch):
    replacements = SimpleNamespace(
        is_available=lambda: True,
        device=lambda index: nullcontext(),
        synchronize=lambda device=None: call("cuCtxSynchronize"),
        current_stream=current_stream,
        stream=StreamContext,
        Stream=Stream,
        ExternalStream=Stream,
        Event=Event,
        CUDAGraph=Graph,
    )
    for name, value in vars(replacements).items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 0)
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    monkeypatch.setattr(_thread, "stream", None, raising=False)
    monkeypatch.setattr(backend, "Network", network_on_the_cpu)
    monkeypatch.setattr(GpuStep, "compile", lambda *unused: None)
    for name in ("run", "run_cudnn", "check_source"):
        monkeypatch.setattr(GpuStep, name, lambda *unused: enqueue(), raising=False)
