import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import command

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("flags", [[], ["--fp16"]])
def test_a_plan_passes_its_gate(camvid_onnx, shared, flags):
    if not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
        pytest.skip("needs TensorRT")
    assert command("build_engine", camvid_onnx, *flags, "-o", "s.plan") == 0
    arguments = ["--engine", "s.plan", "--data", shared / "camvid", "--json", "r.json"]
    assert command("bench", *arguments) == 0
    assert json.loads(Path("r.json").read_text())["memory"]["gpu_mib"] > 0


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_onnx_runtimes_cuda_provider_passes_its_gate(camvid_onnx, few_camvid, precision):
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    options = ["--backend", "onnxruntime", "--device", "cuda", "--precision", precision]
    assert command("bench", "--engine", camvid_onnx, "--data", few_camvid, *options) == 0
