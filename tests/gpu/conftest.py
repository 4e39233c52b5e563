import os
from importlib.util import find_spec

import pytest

import pidnet_deploy

EMULATED = "PIDNET_EMULATED_GPU" in os.environ


@pytest.fixture(params=["tensorrt", "rtx"] if EMULATED else ["installed"])
def build_engine(request, monkeypatch):
    if EMULATED:
        from tests.emulator import standin

        standin.install(monkeypatch, request.param == "rtx")
        return standin.build_engine
    if not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
        pytest.skip("needs TensorRT")
    return lambda *arguments, **options: pidnet_deploy.build_engine(*arguments, **options).path
