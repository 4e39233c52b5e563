"""Real plans, built with TensorRT-RTX, which needs no GPU."""

import json
import shutil
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pidnet_deploy import PidnetError, build_engine, export_onnx
from pidnet_deploy.engines import builder
from pidnet_deploy.engines.profile import resolve_profile
from pidnet_deploy.engines.trt import library
from pidnet_deploy.export.graph import parse_model
from pidnet_deploy.files import sha256
from tests.support import command, damage, python, refused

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
        "mask": (trt.uint8, (1, 90, 130)),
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


@pytest.mark.parametrize("output", ["logits", "probabilities"])
def test_other_outputs_and_fp16_files_build(output, built):
    onnx = export_onnx(
        "random", size=(64, 64), batch_size="dynamic", precision="fp16", output=output
    )
    assert build_engine(onnx).card.precision == "fp16"
    assert (built[0][0], {*built[0][1]}) == ({trt.float16}, {"image", "logits", output})
    with pytest.raises(PidnetError, match="export in FP32"):
        build_engine(onnx, precision="fp32")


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
