import copy
import json
import os
import platform
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pidnet_deploy import Segmenter, build_engine, export_onnx, load_model
from pidnet_deploy.artifacts.card import parse_card
from pidnet_deploy.codegen.target import Target, host
from pidnet_deploy.conversion.graph import UseDef
from pidnet_deploy.data.reader import open_dataset
from pidnet_deploy.evaluation.comparison import Comparator, Prediction
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.evaluation.gate import GATES
from pidnet_deploy.evaluation.onnx_check import open_session
from pidnet_deploy.export import engines as build
from pidnet_deploy.export import plan_builder as builder
from pidnet_deploy.export.qdq import to_tensorrt_form
from pidnet_deploy.export.rounding import LARGEST_STEP, round_weights
from pidnet_deploy.imaging.images import to_pixels
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.runtime.backends import native as native
from pidnet_deploy.runtime.gpu import trt
from tests.support import AVX2, command, python, refused, save

BACKENDS = ["native"] * host().supported + ["openvino", "onnxruntime"]


@pytest.fixture(scope="module")
def calib(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calib")
    for file in sorted((shared / "camvid" / "train").iterdir())[::12]:
        (folder / file.name).symlink_to(file)
    return folder


@pytest.fixture(scope="module")
def int8(trained, calib, tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "s.onnx"
    return export_onnx(trained, path, size=(360, 480), precision="int8", calib=calib)


@pytest.fixture(scope="module")
def assert_inside_the_gate(shared, camvid_onnx):
    """Compare with FP32 on CamVid's validation images, which calibration never saw."""
    dataset = open_dataset(shared / "camvid")
    with Segmenter(camvid_onnx, device="cpu") as exact:
        cases = list(EvalSet(dataset, exact.card, (1, 1)))[::2]
        masks = [exact.predict(case.image).mask for case in cases]

    def check(segment):
        comparator = Comparator(exact.classes, exact.size, 8)
        for case, mask in zip(cases, masks, strict=True):
            comparator.add(Prediction(segment(case.image)), Prediction(mask), case.labels)
        assert not GATES["int8"].failures(found := comparator.result())
        assert found.agreement > 0.99  # a runtime that mistreats one layer still reaches 98%

    return check


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_backend_is_inside_the_gate(int8, backend, assert_inside_the_gate):
    with Segmenter(int8, backend=backend, device="cpu") as segmenter:
        assert segmenter.precision == "int8"
        assert_inside_the_gate(lambda image: segmenter.predict(image).mask)


def test_the_file_is_standard_and_tells_how_it_was_made(int8):
    model = onnx.load(int8.path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 18)]
    calibration = int8.card.calibration
    assert (calibration.images, calibration.held_out, calibration.float_layers) == (25, 6, ())
    assert int8.path.stat().st_size < 9e6


def test_onnx_runtimes_profile_shows_integer_convs(int8):
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    session = onnxruntime.InferenceSession(int8.path, options, providers=["CPUExecutionProvider"])
    session.run(None, {"image": street_scene((360, 480))[None]})
    events = json.loads(Path(session.end_profiling()).read_text())
    ran = Counter(event["args"].get("op_name") for event in events if event["cat"] == "Node")
    assert ran["QLinearConv"] == 70  # all but the last, whose logits stay in float


def test_openvinos_profile_shows_integer_convs(int8):
    with Segmenter(int8, backend="openvino") as segmenter:
        runtime = segmenter._pipeline.model.compiled.get_runtime_model()
    layers = [op.get_rt_info() for op in runtime.get_ops()]
    convs = [info for info in layers if "Convolution" in info["layerType"].astype(str)]
    assert Counter(info["runtimePrecision"].astype(str) for info in convs) == {"u8": 71}


def test_no_weight_pair_can_saturate_16_bits(int8):
    tensors = map(onnx.numpy_helper.to_array, onnx.load(int8.path).graph.initializer)
    largest = max(np.abs(values).max() for values in tensors if values.dtype == np.int8)
    assert 2 * 255 * int(largest) < 2**15


@pytest.mark.skipif(platform.machine() != "x86_64", reason="caps an x86 instruction set")
def test_openvino_stays_right_with_the_instruction_set_capped_to_avx2(
    int8, assert_inside_the_gate, shared
):
    code = """
import pathlib, numpy, pidnet_deploy
with pidnet_deploy.Segmenter(sys.argv[1], backend="openvino") as segmenter:
    files = sorted(pathlib.Path(sys.argv[2]).iterdir())[::2]
    numpy.save("masks.npy", [result.mask for result in segmenter.stream(files)])
    runtime = segmenter._pipeline.model.compiled.get_runtime_model()
    convs = [op.get_rt_info() for op in runtime.get_ops()]
    convs = [info for info in convs if "Convolution" in info["layerType"].astype(str)]
    print(segmenter.backend, {info["primitiveType"].astype(str) for info in convs})
"""
    capped = {
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "NUMBA_CPU_NAME": AVX2.name,
        "NUMBA_CPU_FEATURES": AVX2.features,
    }
    done = python(code, int8.path, shared / "camvid" / "val", env=os.environ | capped)
    assert done.stdout.startswith("openvino"), done.stderr
    assert ("avx2" in done.stdout, "avx512" in done.stdout) == (True, False)
    masks = iter(np.load("masks.npy"))
    assert_inside_the_gate(lambda image: next(masks))


@pytest.mark.skipif(not host().vnni, reason="needs VNNI")
def test_256_bit_vectors_give_the_same_masks(int8, monkeypatch):
    image = street_scene((360, 480))
    wide = Segmenter(int8, backend="native").predict(image).mask
    features = AVX2.features + ",+avxvnni" * host().has("avxvnni")
    monkeypatch.setattr(native, "host", lambda: Target("alderlake", features))
    assert (Segmenter(int8, backend="native").predict(image).mask == wide).mean() > 0.995


def assert_tensorrts_rules(model):
    onnx.checker.check_model(model, full_check=True)
    use_def = UseDef(model.graph)

    def kind(name):
        return use_def.producer[name].op_type if name in use_def.producer else None

    assert [node.op_type for node in use_def.users["image"]] == ["Cast"]
    for node in model.graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero = map(use_def.constant, node.input[1:])
            assert (zero.dtype, zero.any(), bool((scale > 0).all())) == (np.int8, False, True)
        if node.op_type == "QuantizeLinear" and node.input[0] in use_def.constants:
            assert [(a.name, a.i) for a in node.attribute] == [("axis", 0)]
            assert scale.shape == use_def.constant(node.input[0]).shape[:1]
        elif node.op_type == "QuantizeLinear":
            assert scale.ndim == 0
        elif node.op_type == "DequantizeLinear":
            assert kind(node.input[0]) == "QuantizeLinear"
        elif node.op_type == "Conv":
            assert kind(node.input[0]) == kind(node.input[1]) == "DequantizeLinear"
            assert all(use_def.constant(bias).dtype == np.float32 for bias in node.input[2:])
        elif node.op_type == "Add" and (".conv2" in node.name or ".conv3" in node.name):
            assert [*map(kind, node.input)] == ["Conv", "DequantizeLinear"]


def test_the_form_for_tensorrt(int8, assert_inside_the_gate):
    model = onnx.load(int8.path)
    to_tensorrt_form(model.graph)
    assert_tensorrts_rules(model)
    again = copy.deepcopy(model)
    to_tensorrt_form(again.graph)
    assert Counter(n.op_type for n in again.graph.node) == Counter(
        n.op_type for n in model.graph.node
    )
    run = open_session(model.SerializeToString())
    assert_inside_the_gate(lambda image: run(image[None])["mask"][0])


@pytest.fixture
def scenes():
    for seed in range(3):
        save(street_scene((70, 90), seed), f"scenes/{seed}.png")
    return "scenes"


@pytest.mark.no_gpu
def test_rtx_refuses_and_tensorrt_is_given_its_form(int8, small_onnx, scenes, capsys, monkeypatch):
    shutil.copy(small_onnx, "pidnet_s.onnx")
    assert "only look like INT8" in refused(capsys, "build_engine", "--int8", "--calib", scenes)
    assert "only look like INT8" in refused(capsys, "build_engine", int8.path, "-o", "a.plan")

    # TensorRT itself needs a GPU. Its parser is the one in TensorRT-RTX, so that reads the graph.
    rtx, given_graphs = trt.library("tensorrt_rtx"), []
    plain = copy.copy(rtx)
    plain.rtx = False

    def parse_only(library, graph, card, settings):
        builder.parse(rtx, rtx.module.Builder(rtx.logger), graph)
        given_graphs.append(onnx.load_model_from_string(graph))
        return b"ftrt"

    monkeypatch.setattr(build, "_choose_builder", lambda *_: (plain, None))
    monkeypatch.setattr(builder, "serialise", parse_only)
    assert command("build_engine", "--int8", "--calib", scenes) == 0
    assert parse_card(Path("pidnet_s.plan.json").read_text(), "").calibration.images == 2
    assert build_engine(int8, "a.plan").card.precision == "int8"
    flags = ["--size", "64x64", "--int8", "--calib", scenes, "--tensorrt"]
    assert command("export", "--weights", "random", *flags) == 0
    for model in (*given_graphs, onnx.load("pidnet_s.onnx")):
        assert_tensorrts_rules(model)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_sensitive_block_is_found_and_kept_in_float(sensitive, few_camvid, backend):
    done, exact = sensitive
    assert done.card.calibration.float_layers[:2] == ("stem.2.0.conv1", "stem.2.0.conv2")
    with Segmenter(done, backend=backend, device="cpu") as segmenter:
        image = next((few_camvid / "val").iterdir())
        assert (segmenter.predict(image).mask == exact.predict(image).mask).mean() > 0.98


@pytest.fixture(scope="module")
def sensitive(trained, calib, tmp_path_factory):
    """The same function, with one channel so large that a shared range erases the others."""
    model, folder = load_model(trained), tmp_path_factory.mktemp("sensitive")
    block = model.stem[2][0]
    for parameter in block.conv1.bn.parameters():
        parameter.data[:4] *= 300
    block.conv2.conv.weight.data[:, :4] /= 300
    done = export_onnx(model, folder / "s.onnx", size=(240, 320), precision="int8", calib=calib)
    return done, Segmenter(trained, size=(240, 320), device="cpu")


def test_a_dynamic_file_holds_at_sizes_that_calibration_never_saw(trained, calib, shared):
    done = export_onnx(trained, size="dynamic", batch_size="dynamic", precision="int8", calib=calib)
    image = np.tile(to_pixels(sorted((shared / "camvid" / "val").iterdir())[0]), (2, 3, 1))
    exact = Segmenter(trained, device="cpu").predict(image).mask
    for backend in BACKENDS:
        assert (
            Segmenter(done, backend=backend, device="cpu").predict(image).mask == exact
        ).mean() > 0.98


def test_a_fixed_batch_of_the_large_variant_from_one_image():
    save(street_scene((64, 64)), "one/a.png")
    done = export_onnx(
        "random", variant="l", size=(64, 64), batch_size=2, precision="int8", calib="one"
    )
    assert "mirror image" in done.card.calibration.describe()
    image = street_scene((64, 64))
    expected = open_session(done.path.read_bytes())(np.stack([image] * 2))["mask"][0]
    assert (Segmenter(done, device="cpu").predict(image).mask == expected).mean() > 0.8


@given(st.sampled_from([1, 3]), st.integers(1, 40), st.integers(0, 2**32 - 1))
def test_rounding_errors_cancel(size, inputs, seed):
    weights = np.random.default_rng(seed).normal(size=(4, inputs, size, size)).astype(np.float32)
    weights[3] = 0
    rounded = round_weights(weights)
    step = np.abs(weights[:3]).max((1, 2, 3), keepdims=True) / LARGEST_STEP
    steps, errors = rounded[:3] / step, (rounded - weights)[:3] / step
    np.testing.assert_allclose(steps, np.rint(steps), atol=1e-3)
    np.testing.assert_allclose(np.abs(steps).max((1, 2, 3)), LARGEST_STEP, atol=1e-3)
    assert max(np.abs(errors).max(), np.abs(errors.sum((2, 3))).max()) <= 1.001
    assert np.abs(errors.sum((1, 2, 3))).max() <= 0.501
    assert not rounded[3].any()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--int8"], "--calib"),
        (["--calib", "empty"], "--int8"),
        (["--int8", "--fp16"], "not allowed with"),
        (["--int8", "--calib", "empty"], "holds no images"),
        (["--int8", "--calib", "masks"], "holds masks"),
        (["--int8", "--calib", "nowhere"], "does not exist"),
        (["--int8", "--calib", "broken"], "broken/a.jpg is not an image"),
    ],
)
def test_bad_calibration_input(capsys, arguments, cause):
    Path("empty").mkdir()
    save(np.eye(9, dtype=np.uint8), "masks/a.png")
    Path("broken").mkdir()
    Path("broken/a.jpg").write_text("not a picture")
    Path("pidnet_s.onnx").write_text("an earlier export")
    assert cause in refused(capsys, "export", "--weights", "random", "--size", "64x64", *arguments)


def test_bf16_is_used_only_when_asked_for(camvid_onnx, few_camvid, capsys):
    assert Segmenter(camvid_onnx, backend="openvino").precision == "fp32"
    arguments = [
        "--engine",
        camvid_onnx,
        "--data",
        few_camvid,
        "--precision",
        "bf16",
        "--device",
        "cpu",
    ]
    if not host().has("avx512bf16"):
        assert "not BF16" in refused(capsys, "bench", *arguments)
        return
    assert command("bench", *arguments, "--seconds", 0, "--json", "r.json") == 0
    report = json.loads(Path("r.json").read_text())
    assert (report["precision"], report["gate"]["min_agreement"]) == ("bf16", 0.995)
    assert report["agreement"] < 1
