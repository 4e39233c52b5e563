"""TensorRT's runtime, played by ONNX Runtime on the emulated driver's memory.

A "plan" here is an ONNX file behind a plan's first bytes. Each method is checked to exist in the
installed bindings. As TensorRT documents, a context takes activation memory for the profile's
largest shape unless its caller manages that. This tests our runner, and nothing about TensorRT.
"""

import ctypes
import math
from unittest.mock import create_autospec

import numpy as np
import onnx
import onnxruntime
import tensorrt_rtx as trt

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.export import plan_builder as builder
from pidnet_deploy.runtime.gpu.driver import Memory, api, call, open_gpu
from pidnet_deploy.runtime.gpu.trt import library

MAGIC = b"vtrt"
_REAL_RUNTIME = trt.Runtime
_STRATEGY = trt.ExecutionContextAllocationStrategy
ACTIVATION_BYTES = 64  # for each pixel
HOST_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def like(real, **methods):
    fake = create_autospec(real, instance=True, spec_set=True)
    for name, method in methods.items():
        getattr(fake, name).side_effect = method
    return fake


def memory(address, like_array):
    block = (ctypes.c_char * like_array.nbytes).from_address(address)
    return np.ndarray(like_array.shape, like_array.dtype, block)


def launch_on_host(stream, function):
    """Enqueue a `HOST_FUNCTION`, which the caller keeps alive."""
    call(
        "cuLaunchHostFunc", stream, api().CUhostFn(ctypes.cast(function, ctypes.c_void_p).value), 0
    )


def context(session, strategy):
    addresses, fixed = {}, tuple(session.get_inputs()[0].shape)
    shapes = {"image": fixed} if all(isinstance(n, int) for n in fixed) else {}
    names = [output.name for output in session.get_outputs()]
    activations = {}

    def needed():
        return ACTIVATION_BYTES * math.prod(shapes["image"][:3]) if shapes else 0

    if strategy != _STRATEGY.USER_MANAGED:
        try:
            own = Memory(open_gpu(0), ACTIVATION_BYTES * int(session.get_modelmeta().description))
        except PidnetError:
            return None
        activations.update(address=own.address, size=own.size, owner=own)

    @HOST_FUNCTION
    def run(_):
        image = memory(addresses["image"], np.empty(shapes["image"], np.uint8))
        for name, values in zip(names, session.run(names, {"image": image}), strict=True):
            memory(addresses[name], values)[...] = values

    def enqueue(stream):
        if {*addresses} != {"image", *names} or any(a % 256 for a in addresses.values()):
            return False
        if activations.get("size", 0) < needed():
            return False
        try:
            device = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            call("cuPointerGetAttribute", device, activations["address"] + needed() - 1)
            launch_on_host(stream, run)
        except PidnetError:
            return False
        return True

    return like(
        trt.IExecutionContext,
        set_input_shape=lambda name, shape: shapes.setdefault(name, shape) == shape,
        set_tensor_address=lambda name, address: addresses.setdefault(name, address) == address,
        update_device_memory_size_for_shapes=needed,
        set_device_memory=lambda address, size: activations.update(address=address, size=size),
        execute_async_v3=enqueue,
    )


def runtime_config():
    strategies, kernels = [_STRATEGY.STATIC], like(trt.IRuntimeCache, serialize=lambda: b"kernels")
    return like(
        trt.IRuntimeConfig,
        create_runtime_cache=lambda: kernels,
        set_execution_context_allocation_strategy=strategies.append,
        get_execution_context_allocation_strategy=lambda: strategies[-1],
    )


def engine(data):
    if data == MAGIC:
        return None
    session = onnxruntime.InferenceSession(data.removeprefix(MAGIC))
    shapes = {t.name: t.shape for t in (*session.get_inputs(), *session.get_outputs())}

    def create_context(given=_STRATEGY.STATIC):
        if not isinstance(given, _STRATEGY):
            given = given.get_execution_context_allocation_strategy()
        return context(session, given)

    fake = like(
        trt.ICudaEngine,
        create_runtime_config=runtime_config,
        get_tensor_name=list(shapes).__getitem__,
        get_tensor_shape=shapes.get,
        create_execution_context=create_context,
    )
    fake.num_io_tensors = len(shapes)
    return fake


def runtime(logger):
    def validity(data):
        stale = trt.EngineValidity.INVALID, int(trt.EngineInvalidityDiagnostics.VERSION_MISMATCH)
        return stale if data == MAGIC else (trt.EngineValidity.VALID, 0)

    return like(_REAL_RUNTIME, deserialize_cuda_engine=engine, get_engine_validity=validity)


def serialise(library, graph, card, settings):
    model = onnx.load_model_from_string(graph)
    model.doc_string = str(math.prod(settings.profile[2]))  # the most pixels
    return MAGIC + model.SerializeToString()


def install(monkeypatch, rtx):
    monkeypatch.setattr(trt, "Runtime", runtime)
    monkeypatch.setattr(builder, "serialise", serialise)
    monkeypatch.setattr(library("tensorrt_rtx"), "rtx", rtx)
