import os
from importlib.util import find_spec

import pytest

import pidnet_deploy

EMULATED = "PIDNET_EMULATED_GPU" in os.environ
PLAN_RUNTIMES = ["tensorrt", "rtx"] if EMULATED else ["tensorrt"]


@pytest.fixture(autouse=True)
def _no_capture_fails(caplog):
    """The masks are right without a graph too, so no other check would notice."""
    yield
    assert not [r for r in caplog.get_records("call") if "CUDA graph failed" in r.getMessage()]


def _prepare(runtime, monkeypatch):
    if EMULATED:
        from tests.emulator import standin, torch_cuda

        if runtime == "cuda":
            torch_cuda.install(monkeypatch)
        else:
            standin.install(monkeypatch, runtime == "rtx")
    elif runtime == "cuda":
        pytest.importorskip("triton")
    elif not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
        pytest.skip("needs TensorRT")


@pytest.fixture(params=PLAN_RUNTIMES)
def build_engine(request, monkeypatch):
    _prepare(request.param, monkeypatch)
    return lambda *arguments, **options: pidnet_deploy.build_engine(*arguments, **options).path


@pytest.fixture(params=[*PLAN_RUNTIMES, "cuda"])
def open_on_gpu(request, monkeypatch):
    """Opens an ONNX file in FP32, on each backend that uses the GPU pipeline."""
    _prepare(request.param, monkeypatch)

    def open_file(onnx, tile=False, **profile):
        if request.param == "cuda":
            return pidnet_deploy.Segmenter(onnx, backend="cuda", precision="fp32", tile=tile)
        return pidnet_deploy.Segmenter(
            pidnet_deploy.build_engine(onnx, "s.plan", **profile), tile=tile
        )

    return open_file
