"""New files use opset 18. Those of opset 19, from earlier releases, work as before."""

import lzma
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from pidnet_deploy import Segmenter, build_cpu_engine, build_engine, export_onnx
from pidnet_deploy.artifacts.onnx_file import cut_at_logits, parse_model
from pidnet_deploy.conversion.graph import relabel_opset
from pidnet_deploy.data.reader import open_calibration
from pidnet_deploy.export.int8 import to_int8
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models.named import locate
from pidnet_deploy.runtime.backends.onnxruntime import OnnxRuntimeModel
from pidnet_deploy.runtime.base import Options
from pidnet_deploy.runtime.model_file import ModelFile
from tests.support import CPU_BACKENDS, ROOT, needs_native, save


def opsets(model):
    return [(entry.domain, entry.version) for entry in model.opset_import]


@pytest.fixture
def stored():
    file = Path("v1.onnx")
    file.write_bytes(lzma.decompress((ROOT / "tests" / "stored" / "v1.onnx.xz").read_bytes()))
    assert opsets(onnx.load(file)) == [("", 19)]
    return file


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_new_file_is_valid_opset_18(precision):
    calib = save(street_scene((64, 64)), "scenes/a.png").parent if precision == "int8" else None
    model = onnx.load(export_onnx("random", size=(64, 64), precision=precision, calib=calib).path)
    assert opsets(model) == [("", 18)]
    onnx.checker.check_model(model, full_check=True)


@pytest.mark.parametrize(
    ("backend", "precision"), [*((name, "fp32") for name in CPU_BACKENDS), ("onnxruntime", "fp16")]
)
def test_both_opsets_give_the_same_logits(backend, precision):
    model = onnx.load(export_onnx(path="18.onnx", size=(120, 160), precision=precision).path)
    model.opset_import[0].version = 19
    onnx.save(model, "19.onnx")
    new, old = (
        Segmenter(file, backend=backend, device="cpu").logits(street_scene((120, 160)))
        for file in ("18.onnx", "19.onnx")
    )
    np.testing.assert_allclose(new, old, atol=1e-4)


def test_a_stored_file_builds_as_a_plan_and_quantises(stored):
    pytest.importorskip("tensorrt_rtx")
    assert build_engine(stored, precision="fp16", sm=[89]).card.output == "logits"
    model, card = parse_model(stored.read_bytes(), stored)
    cut_at_logits(model)
    scenes = open_calibration(save(street_scene((64, 64)), "scenes/a.png").parent, "int8", None)
    quantised, calibration = to_int8(model, card, scenes, tensorrt=True, progress=False)
    onnx.checker.check_model(quantised, full_check=True)
    assert calibration.agreement == 1


@needs_native
def test_a_stored_file_builds_as_a_cpu_engine(stored):
    assert build_cpu_engine(stored).path.read_bytes().startswith(b"PIDNETCP")


def test_a_graph_that_needs_opset_19_keeps_it(stored):
    model = onnx.load(stored)
    pool = next(node for node in model.graph.node if node.op_type == "AveragePool")
    pool.attribute.append(onnx.helper.make_attribute("dilations", [1, 1]))
    relabel_opset(model, 18)
    assert opsets(model) == [("", 19)]


def test_the_cuda_provider_gets_opset_18_and_what_it_leaves_is_reported(
    stored, monkeypatch, caplog
):
    given = []

    class WithoutKernels(onnxruntime.InferenceSession):
        """A real session that claims CUDA, and leaves every node to the CPU."""

        def __init__(self, graph, options, **ignored):
            given.append(onnx.load_model_from_string(graph))
            super().__init__(graph, options, providers=["CPUExecutionProvider"])

        def get_providers(self):
            return ["CUDAExecutionProvider", "CPUExecutionProvider"]

    monkeypatch.setattr(onnxruntime, "InferenceSession", WithoutKernels)
    cuda = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: cuda)
    OnnxRuntimeModel(ModelFile(locate(stored, None)), Options(0, None, 1, None, False))
    assert opsets(given[0]) == [("", 18)]
    assert "Resize nodes" in caplog.text
