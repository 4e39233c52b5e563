"""Real plans, built with TensorRT-RTX, which needs no GPU."""

import copy
import json
import logging
import re
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pidnet_deploy import PidnetError, build_engine, export_onnx
from pidnet_deploy.artifacts.onnx_file import parse_model
from pidnet_deploy.artifacts.plan import how_to_rebuild
from pidnet_deploy.conversion.graph import UseDef
from pidnet_deploy.core.files import sha256
from pidnet_deploy.evaluation.onnx_check import open_session
from pidnet_deploy.export import engines as build
from pidnet_deploy.export import plan_builder as builder
from pidnet_deploy.export.profile import resolve_profile
from pidnet_deploy.imaging.reference import bilinear
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.runtime.gpu.trt import library
from tests.support import command, damage, python, refused, save

pytestmark = pytest.mark.no_gpu
trt = pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def built(monkeypatch):
    """Records the conv types and the input and outputs of the networks that TensorRT is given."""
    seen, parse = [], builder.parse

    def spy(*arguments):
        network, parser = parse(*arguments)
        layers = [network.get_layer(n) for n in range(network.num_layers)]
        ends = [network.get_input(0), *map(network.get_output, range(network.num_outputs))]
        convs = {x.get_output(0).dtype for x in layers if x.type == trt.LayerType.CONVOLUTION}
        seen.append((convs, {end.name: (end.dtype, tuple(end.shape)) for end in ends}))
        return network, parser

    monkeypatch.setattr(builder, "parse", spy)
    return seen


@pytest.mark.parametrize("variant", "sml")
def test_each_variant_builds_in_both_precisions(variant, built, capsys):
    assert command("export", "--variant", variant, "--weights", "random", "--size", "90x130") == 0
    plan, sizes = Path(f"pidnet_{variant}.plan"), []
    for flags, precision in (([], "fp32"), (["--fp16"], "fp16")):
        assert command("build_engine", *flags) == 0
        card = json.loads(Path(f"{plan}.json").read_text())
        assert plan.read_bytes().startswith(b"vtrt")  # no header of ours
        assert (card["precision"], card["plan"]["sha256"]) == (precision, sha256(plan.read_bytes()))
        sizes.append(plan.stat().st_size)
    ends = {
        "image": (trt.uint8, (1, 90, 130, 3)),
        "logits": (trt.float32, (1, 19, 12, 17)),
    }
    assert built == [({trt.float32}, ends), ({trt.float16}, ends)]
    assert 0.4 < sizes[1] / sizes[0] < 0.6
    assert capsys.readouterr().out.count("RANDOM") == 3


def test_a_dynamic_plan_has_the_shapes_asked_for(dynamic_onnx, built):
    arguments = ["--min-shape", "32x48", "--opt-shape", "2x90x130", "--max-shape", "4x200x300"]
    more = ["--workspace", 512, "--sm", 89, "--sm", 86, "--fp16", "-o", "d.plan"]
    assert command("build_engine", dynamic_onnx, *arguments, *more) == 0
    plan = json.loads(Path("d.plan.json").read_text())["plan"]
    shapes = [plan[name] for name in ("minimum", "usual", "maximum")]
    assert (shapes, plan["target"]) == ([[1, 32, 48], [2, 90, 130], [4, 200, 300]], "SM 86, 89")
    assert built[0][1]["image"] == (trt.uint8, (-1, -1, -1, 3))


@pytest.mark.parametrize("output", ["logits", "mask", "probabilities"])
def test_other_outputs_and_fp16_files_build(output, built):
    file = export_onnx(
        "random", size=(64, 64), batch_size="dynamic", precision="fp16", output="probabilities"
    )
    done = build_engine(file, output=output)
    assert (done.card.precision, done.card.output) == ("fp16", output)
    hint = how_to_rebuild(done.path, done.card)
    assert re.findall(r"--output (\w+)", hint) == [output] * (output != "logits")
    assert (built[0][0], {*built[0][1]}) == ({trt.float16}, {"image", "logits", output})
    with pytest.raises(PidnetError, match="export in FP32"):
        build_engine(file, precision="fp32")


@pytest.fixture(scope="module")
def cityscapes_onnx(tmp_path_factory):
    return export_onnx("random", tmp_path_factory.mktemp("large") / "s.onnx", size=(1024, 2048))


@pytest.mark.parametrize("flags", [[], ["--output", "mask"]])
def test_s_at_full_size_needs_under_64_mb_of_activations(cityscapes_onnx, flags, caplog):
    with caplog.at_level(logging.DEBUG, "pidnet_deploy.runtime.gpu.trt"):
        assert command("build_engine", cityscapes_onnx.path, "--fp16", *flags, "-o", "s.plan") == 0
    [activations] = re.findall(r"Total Activation Memory: (\d+)", caplog.text)
    assert 0 < int(activations) < 64e6


@pytest.fixture
def graphs(monkeypatch):
    """Records the ONNX graphs that TensorRT's parser has accepted."""
    seen, parse = [], builder.parse

    def spy(library, trt_builder, graph):
        parsed = parse(library, trt_builder, graph)
        seen.append(onnx.load_model_from_string(graph))
        return parsed

    monkeypatch.setattr(builder, "parse", spy)
    return seen


def test_a_plans_graph_has_no_split_and_gives_the_files_mask(packaged_onnx, graphs):
    build_engine(packaged_onnx, "s.plan", output="mask")
    assert "Split" in {node.op_type for node in onnx.load(packaged_onnx).graph.node}
    assert "Split" not in {node.op_type for node in graphs[0].graph.node}
    image = street_scene((360, 480))[None]
    found = open_session(graphs[0].SerializeToString())(image)
    expected = open_session(packaged_onnx.read_bytes())(image)
    np.testing.assert_allclose(found["logits"], expected["logits"], atol=1e-4)
    assert (found["mask"] == expected["mask"]).mean() > 0.9999


def posing_as_tensorrt(monkeypatch, *release):
    """TensorRT needs a GPU, so TensorRT-RTX is given the graph that was made for it."""
    posing = copy.copy(library("tensorrt_rtx"))
    posing.rtx, posing.release = False, release
    monkeypatch.setattr(build, "_choose_builder", lambda *_: (posing, None))
    monkeypatch.setattr(builder, "_TimingCache", lambda *_: None)
    return posing


def test_a_strongly_typed_int8_plan_has_fp16_for_the_rest(graphs, built, monkeypatch):
    images = [street_scene((120, 160), seed) for seed in range(4)]
    for n, image in enumerate(images):
        save(image, f"scenes/{n}.png")
    int8 = export_onnx(size=(120, 160), precision="int8", calib="scenes")
    posing_as_tensorrt(monkeypatch, 11, 1)
    assert build_engine(int8).card.precision == "int8"
    [model] = graphs
    onnx.checker.check_model(model, full_check=True)
    assert built[0][0] == {trt.float16}
    assert built[0][1]["logits"][0] == trt.float32
    assert "Split" not in {node.op_type for node in model.graph.node}

    def mask(graph):
        logits = open_session(graph)(images[0][None])["logits"][0]
        return bilinear(logits, (120, 160), align_corners=True).argmax(0)

    assert (mask(model.SerializeToString()) == mask(int8.path.read_bytes())).mean() > 0.97

    file = UseDef(onnx.load(int8.path).graph)
    tiny = next(
        n.input[1] for n in file.producer.values() if n.input[0].endswith("weight_quantized")
    )
    build_engine(damage(int8.path, "tiny.onnx", lambda scale: scale * 1e-9, tiny))
    [scale] = [tensor for tensor in graphs[1].graph.initializer if tensor.name == tiny]
    assert onnx.numpy_helper.to_array(scale).min() > 0


@pytest.mark.parametrize(
    ("precision", "flags"), [("fp32", []), ("fp16", ["FP16"]), ("int8", ["FP16", "INT8"])]
)
def test_the_flags_asked_of_a_weakly_typed_builder(dynamic_card, monkeypatch, precision, flags):
    old = posing_as_tensorrt(monkeypatch, 10, 3)
    names = SimpleNamespace(TF32="TF32", FP16="FP16", INT8="INT8")
    old.module = SimpleNamespace(BuilderFlag=names, PreviewFeature=SimpleNamespace())
    settings = builder.Settings(None, ((1, 64, 96),) * 3, None, None, (), False)
    config = builder.configure(
        old, mock.Mock(), replace(dynamic_card, precision=precision), settings
    )
    assert [call.args[0] for call in config.set_flag.call_args_list] == flags


def test_a_dynamic_plan_may_resize_its_activations(dynamic_card):
    rtx, feature = library("tensorrt_rtx"), trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10
    real = trt.Builder(rtx.logger)
    config = real.create_builder_config()
    config.set_preview_feature(feature, False)  # TensorRT-RTX has it on already
    off = mock.Mock(wraps=real, create_builder_config=lambda: config)
    settings = builder.Settings(None, ((1, 64, 96),) * 3, None, None, (), False)
    assert builder.configure(rtx, off, dynamic_card, settings).get_preview_feature(feature)


def test_a_tensor_too_large_for_an_old_tensorrt_is_refused(dynamic_onnx, monkeypatch, capsys):
    posing_as_tensorrt(monkeypatch, 10, 10)
    model, card = parse_model(dynamic_onnx.read_bytes(), dynamic_onnx)
    many = replace(card, classes=tuple(map(str, range(121))), palette=((0, 0, 0),) * 121)
    monkeypatch.setattr(build, "_read_onnx", lambda source: (model, many))
    error = refused(capsys, "build_engine", dynamic_onnx, "--output", "mask", "-o", "d.plan")
    assert "8x1088x2048 needs a tensor of 2,156,920,832 values" in error


def test_the_exported_file_builds_as_it_is_and_fp32_has_no_tf32(small_onnx):
    rtx = library("tensorrt_rtx")
    _, card = parse_model(small_onnx.read_bytes(), small_onnx)
    settings = builder.Settings(None, ((1, 64, 96),) * 3, 256, None, (), False)
    assert builder.serialise(rtx, small_onnx.read_bytes(), card, settings).startswith(b"vtrt")
    config = builder.configure(rtx, trt.Builder(rtx.logger), card, settings)
    assert not config.get_flag(trt.BuilderFlag.TF32)
    assert config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 256 * 2**20

    cancelled = threading.Event()
    cancelled.set()
    with pytest.raises(PidnetError, match="could not build"):
        builder._build(rtx, small_onnx.read_bytes(), card, settings, cancelled)


def test_building_imports_no_torch(small_onnx):
    code = (
        "import pidnet_deploy; pidnet_deploy.build_engine(sys.argv[1], 'a.plan', precision='fp16')"
    )
    done = python(code, small_onnx, without=["torch"])
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


shapes = st.none() | st.tuples(st.integers(1, 4), st.integers(1, 3000), st.integers(1, 3000))


@given(shapes, st.integers(0, 2))
def test_default_shapes_give_way_to_a_given_one(dynamic_card, shape, place):
    given_shapes = [shape if index == place else None for index in range(3)]
    profile = resolve_profile(replace(dynamic_card, batch=shape and shape[0]), *given_shapes)
    assert shape in (None, profile[place])
    assert all(low <= middle <= high for low, middle, high in zip(*profile, strict=True))


@pytest.fixture(scope="module")
def dynamic_card(dynamic_onnx):
    return parse_model(dynamic_onnx.read_bytes(), dynamic_onnx)[1]


@pytest.fixture
def _here(small_onnx):
    shutil.copy(small_onnx, "pidnet_s.onnx")
    build_engine("pidnet_s.onnx", precision="fp16")


@pytest.mark.usefixtures("_here")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--max-shape", "128x128"], "--size dynamic"),
        (["--output", "scores"], "invalid choice"),
        (["--output", "mask", "--cpu"], "only -o"),
        (["--device", "0"], "no NVIDIA GPU"),
        (["--device", "cpu"], "built for a GPU"),
        (["--sm", "90"], "not 90"),
        (["--workspace", "0"], "workspace"),
        (["--timing-cache", "t"], "times no kernels"),
        (["-o", "pidnet_s.onnx"], "overwrite"),
        (["pidnet_s.plan"], "not an ONNX file"),
    ],
)
def test_bad_arguments_leave_the_earlier_plan(capsys, arguments, cause):
    assert cause in refused(capsys, "build_engine", *arguments)


def test_weights_that_are_not_finite_build_no_plan(small_onnx, capsys):
    damage(small_onnx, "nan.onnx", lambda weight: weight * float("nan"))
    assert "NaN" in refused(capsys, "build_engine")


def test_the_onnx_file_is_not_guessed(capsys):
    assert "no ONNX file" in refused(capsys, "build_engine")
    for name in ("pidnet_s.onnx", "pidnet_m.onnx"):
        Path(name).touch()
    assert "pidnet_m.onnx, pidnet_s.onnx" in refused(capsys, "build_engine")


@pytest.mark.usefixtures("_here")
def test_a_plan_that_cannot_run_says_what_to_do(capsys, small_plan):
    Path("my data").mkdir()
    shutil.copy(small_plan, "my data/any.png")
    error = refused(capsys, "bench", "--engine", "pidnet_s.plan", "--data", "my data")
    assert "no NVIDIA GPU" in error
    assert error.endswith("  pidnet-bench --engine pidnet_s.onnx --data 'my data'\n")

    plan = Path("pidnet_s.plan")
    plan.write_bytes(plan.read_bytes()[:100_000])
    error = refused(capsys, "bench", "--engine", plan)
    assert (
        f"cut off, damaged or from another build. It was built by tensorrt_rtx {trt.__version__}"
        in error
    )
    assert "pidnet-build-engine pidnet_s.onnx --fp16 -o pidnet_s.plan" in error
    Path("pidnet_s.plan.json").write_text("{")
    assert "damaged" in refused(capsys, "bench", "--engine", plan)
    Path("pidnet_s.plan.json").unlink()
    assert "has no card" in refused(capsys, "bench", "--engine", plan)
