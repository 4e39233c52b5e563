"""TensorRT's runtime, played by ONNX Runtime on the emulated driver's memory.

A "plan" here is an ONNX file behind a plan's first bytes. Each method is checked to exist in the
installed bindings. This tests our runner's logic, and nothing about TensorRT.
"""

import ctypes
from pathlib import Path
from unittest.mock import create_autospec

import numpy as np
import onnxruntime
import tensorrt_rtx as trt
from msgspec.structs import replace

from pidnet_deploy.card import Plan
from pidnet_deploy.engines.driver import api, call
from pidnet_deploy.engines.plan import write_plan
from pidnet_deploy.engines.profile import resolve_profile
from pidnet_deploy.engines.trt import library
from pidnet_deploy.export.graph import parse_model
from pidnet_deploy.files import sha256

MAGIC = b"vtrt"
_REAL_RUNTIME = trt.Runtime


def like(real, **methods):
    fake = create_autospec(real, instance=True, spec_set=True)
    for name, method in methods.items():
        getattr(fake, name).side_effect = method
    return fake


def memory(address, like_array):
    block = (ctypes.c_char * like_array.nbytes).from_address(address)
    return np.ndarray(like_array.shape, like_array.dtype, block)


def context(session):
    addresses, fixed = {}, tuple(session.get_inputs()[0].shape)
    shapes = {"image": fixed} if all(isinstance(n, int) for n in fixed) else {}
    names = [output.name for output in session.get_outputs()]

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def run(_):
        image = memory(addresses["image"], np.empty(shapes["image"], np.uint8))
        for name, values in zip(names, session.run(names, {"image": image}), strict=True):
            memory(addresses[name], values)[...] = values

    def enqueue(stream):
        call("cuLaunchHostFunc", stream, api().CUhostFn(ctypes.cast(run, ctypes.c_void_p).value), 0)
        return {*addresses} == {"image", *names} and not any(a % 256 for a in addresses.values())

    return like(
        trt.IExecutionContext,
        set_input_shape=lambda name, shape: shapes.setdefault(name, shape) == shape,
        set_tensor_address=lambda name, address: addresses.setdefault(name, address) == address,
        execute_async_v3=enqueue,
    )


def engine(data):
    if data == MAGIC:
        return None
    session = onnxruntime.InferenceSession(data.removeprefix(MAGIC))
    kernels = like(trt.IRuntimeCache, serialize=lambda: b"kernels")
    return like(
        trt.ICudaEngine,
        create_runtime_config=lambda: like(
            trt.IRuntimeConfig, create_runtime_cache=lambda: kernels
        ),
        get_tensor_shape={
            t.name: t.shape for t in (*session.get_inputs(), *session.get_outputs())
        }.get,
        create_execution_context=lambda *config: context(session),
    )


def runtime(logger):
    def validity(data):
        stale = trt.EngineValidity.INVALID, int(trt.EngineInvalidityDiagnostics.VERSION_MISMATCH)
        return stale if data == MAGIC else (trt.EngineValidity.VALID, 0)

    return like(_REAL_RUNTIME, deserialize_cuda_engine=engine, get_engine_validity=validity)


def install(monkeypatch, rtx):
    monkeypatch.setattr(trt, "Runtime", runtime)
    monkeypatch.setattr(library("tensorrt_rtx"), "rtx", rtx)


def build_engine(onnx, path, min_shape=None, max_shape=None):
    onnx, path = Path(onnx), Path(path)
    card = parse_model(onnx.read_bytes(), onnx)[1]
    data, profile = MAGIC + onnx.read_bytes(), resolve_profile(card, min_shape, None, max_shape)
    plan = Plan(sha256(data), "tensorrt_rtx", trt.__version__, "SM 89", str(onnx), *profile)
    write_plan(path, data, replace(card, plan=plan))
    return path
