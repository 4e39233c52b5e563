"""The C++ library: built and installed with AddressSanitizer, and used from an outside project."""

import lzma
import os
import random
import shutil
import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from pidnet_deploy import Segmenter, build_cpu_engine, build_engine, export_onnx
from pidnet_deploy.compiler.cpu import engine_file
from pidnet_deploy.core.files import sha256
from pidnet_deploy.imaging import reference
from pidnet_deploy.imaging.scene import street_scene
from tests import one_output
from tests.imaging.frames import SPACES, encode
from tests.runtime import stride_four
from tests.support import ROOT, command, damage, needs_native, save

pytestmark = [
    pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake"),
    pytest.mark.xdist_group("cpp"),
]
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-sanitize=vptr"]
SIZES = [(360, 480), (1, 1), (129, 203), (7, 900), (721, 1283)]
TENSORRT = os.environ.get("TensorRT_ROOT")  # noqa: SIM112


def call(*line, **options):
    done = subprocess.run(
        [*map(str, line)], capture_output=True, encoding="utf-8", check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cuda_headers():
    return next(f for f in files("nvidia-cuda-runtime-cu12") if f.name == "cuda.h").locate().parent


@pytest.fixture(autouse=True)
def _sanitizer_settings(monkeypatch, _empty_folder):
    monkeypatch.setenv("TBB_ENABLE_SANITIZERS", "1")
    monkeypatch.setenv("ASAN_OPTIONS", "protect_shadow_gap=0")  # which CUDA needs
    # OpenVINO's thread pool does not always free its own state before the process ends.
    Path("leaks").write_text("leak:libtbb\nleak:libhwloc\n")
    monkeypatch.setenv("LSAN_OPTIONS", "suppressions=leaks:print_suppressions=0")


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    root = tmp_path_factory.mktemp("cpp")
    if not any(Path(top, "include/nlohmann").exists() for top in ("/usr", "/usr/local")):
        pytest.skip("needs nlohmann-json3-dev")
    flags = [f"-DCMAKE_{name}_FLAGS={' '.join(SANITIZE)} -Werror" for name in ("C", "CXX")]
    flags += ["-DCMAKE_BUILD_TYPE=None"]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    call(
        "cmake",
        "-S",
        ROOT / "engines",
        "-B",
        root / "build",
        *flags,
        "-DPIDNET_OPENVINO=ON",
        env=env,
    )
    call("cmake", "--build", root / "build", "-j2")
    call("cmake", "--install", root / "build", "--prefix", root / "prefix")
    shutil.rmtree(root / "build")
    found = f"-DCMAKE_PREFIX_PATH={root / 'prefix'}"
    call("cmake", "-S", ROOT / "tests" / "cpp", "-B", root / "outside", *flags, found)
    call("cmake", "--build", root / "outside", "-j2")
    return root / "outside"


@pytest.fixture(scope="module")
def cpu_engine(packaged_onnx):
    return build_cpu_engine(packaged_onnx).path


def run(programs, model, *images, precision="", threads=0):
    line = [programs / "run", model, precision, threads, *images]
    return subprocess.run([*map(str, line)], capture_output=True, encoding="utf-8", check=False)


def error_of(programs, model, *images, **options):
    done = run(programs, model, *images, **options)
    assert done.returncode == 2, done.stderr
    return done.stderr


def assert_agrees(programs, model, in_python, backend, sizes=SIZES, least=0.999, **options):
    arguments, expected = [], []
    with Segmenter(in_python, precision=options.get("precision")) as segmenter:
        for index, (height, width) in enumerate(sizes):
            image, bgr = street_scene((height, width), index), index % 2
            expected.append(segmenter.predict(image).mask)
            rows = (image[..., ::-1] if bgr else image).reshape(height, -1)
            padded = np.pad(rows, [(0, 0), (0, index)], constant_values=255).tobytes()
            Path(f"{index}").write_bytes(padded[: len(padded) - index])
            arguments += [
                height,
                width,
                index and 3 * width + index,
                "bgr" if bgr else "rgb",
                index,
            ]
    done = run(programs, model, *arguments, **options)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [backend, segmenter.precision, *segmenter.classes]
    for index, mask in enumerate(expected):
        assert (np.fromfile(f"{index}.mask", np.uint8) == mask.ravel()).mean() >= least
    assert len(np.unique(expected[0])) > min(3, len(segmenter.classes) - 1)


def test_an_onnx_file_agrees_with_python(programs, packaged_onnx):
    assert_agrees(programs, packaged_onnx, packaged_onnx, "openvino")


@pytest.mark.parametrize("batch", ["dynamic", 2])
def test_a_dynamic_file_agrees_with_python(programs, batch):
    names = ['é "quoted" <b>', *map(str, range(10))]
    model = export_onnx(size="dynamic", batch_size=batch, classes=names).path
    assert_agrees(programs, model, model, "openvino", SIZES[:4])


@needs_native
@pytest.mark.parametrize("threads", [1, 3, 70])
def test_a_cpu_engine_agrees_with_python(programs, cpu_engine, packaged_onnx, threads):
    sizes = SIZES if threads == 3 else SIZES[:1]
    assert_agrees(programs, cpu_engine, packaged_onnx, "native", sizes, threads=threads)


def test_an_int8_cpu_engine_agrees_with_python(programs, few_camvid):
    assert command("export", "--size", "187x251", "--int8", "--calib", few_camvid) == 0
    assert command("build_engine", "--cpu") == 0
    assert_agrees(programs, "pidnet_s.cpu", "pidnet_s.onnx", "native", SIZES[:3])


def test_the_card_gives_the_stride_and_the_corner_alignment(programs):
    model = stride_four.write("four.onnx")
    for size in (stride_four.SIZE, (131, 77)):
        (image := street_scene(size)).tofile("in")
        assert run(programs, model, *size, 0, "rgb", "in").returncode == 0
        stride_four.assert_right(np.fromfile("in.mask", np.uint8).reshape(size), image)
    for changes, words in (
        *(({"output_stride": n}, "from 1 to 256") for n in (0, -4, 257, 2**32 + 4, 4.5, "4")),
        ({"output_stride": 8}, "does not describe"),
        ({"output_stride": None}, "damaged"),
        ({"align_corners": None}, "damaged"),
        ({"align_corners": 0}, "damaged"),
    ):
        changed = stride_four.write("changed.onnx", **changes)
        assert words in error_of(programs, changed, 4, 4, 0, "rgb", "in")


def test_a_version_1_card_means_stride_8_and_aligned_corners(programs):
    stored = ROOT / "tests" / "stored" / "v1.onnx.xz"
    Path("v1.onnx").write_bytes(lzma.decompress(stored.read_bytes()))
    (image := street_scene((131, 77))).tofile("in")
    assert run(programs, "v1.onnx", 131, 77, 0, "rgb", "in").returncode == 0
    with Segmenter("v1.onnx") as segmenter:
        expected = reference.mask((r := segmenter.predict(image)).scores, r.placement, True)
    assert (np.fromfile("in.mask", np.uint8) == expected.ravel()).mean() > 0.999


@pytest.mark.parametrize("tile", [0, 1])
def test_every_kind_of_frame_agrees_with_python(programs, monkeypatch, tile):
    model, roi, space = stride_four.write("four.onnx"), (3, 5, 157, 90), SPACES[3]
    settings = {"tile": tile, "matrix": 1, "full_range": 1, "confidence": 1, "bits": 12 * tile}
    for name, value in (*settings.items(), *zip("xywh", roi, strict=True)):
        monkeypatch.setenv(name, str(value))
    arguments, results = [], {}
    with Segmenter(model, tile=bool(tile), bits=12) as segmenter:
        for format in ("rgb", "bgr", "nv12", "yuyv", "i420"):
            frame = encode(street_scene((100, 160)), format, space)
            (frame := frame.astype(np.uint16) << 4 if tile else frame).tofile(format)
            colour = {} if format in ("rgb", "bgr") else space._asdict()
            results[format] = segmenter.predict(frame, format=format, roi=roi, **colour)
            arguments += [100, 160, 0, format, format]
    done = run(programs, model, *arguments)
    assert done.returncode == 0, done.stderr
    for format, result in results.items():
        assert (np.fromfile(f"{format}.mask", np.uint8) == result.mask.ravel()).mean() > 0.999
        found = np.fromfile(f"{format}.confidence", np.float32)
        np.testing.assert_allclose(found, result.confidence.ravel(), atol=1e-5)


def assert_right_areas(program, engine, *prefix, **options):
    (frame := encode(street_scene((120, 200)), "nv12")).tofile("frame")
    with Segmenter(engine) as segmenter, open("frame", "rb") as file:
        result = segmenter.predict(frame, format="nv12")
        lines = call(*prefix, program, engine, 120, 200, stdin=file, **options).splitlines()
    assert len(lines) > 3
    for name, area, confidence in map(str.split, lines):
        assert abs(int(area) - result.areas()[name]) <= 2
        mean = result.confidence[result.mask == result.classes.index(name)].mean()
        assert abs(float(confidence) - mean) < 0.01


@needs_native
def test_c_programs(programs, cpu_engine):
    assert_right_areas(programs / "c_example" / "areas", cpu_engine)
    call(programs / "misuse", cpu_engine)


@needs_native
def test_the_installed_files_run_anywhere_with_no_python(programs, cpu_engine, packaged_onnx):
    libraries = Path(shutil.copytree(programs.parent / "prefix", "moved", symlinks=True), "lib")
    env = {k: v for k, v in os.environ.items() if "SAN" in k} | {"LD_LIBRARY_PATH": libraries}
    program = programs / "c_example" / "areas"
    loaded = call("ldd", program, env=env)
    assert "moved/lib/pidnet/libopenvino" in loaded
    assert sys.prefix not in loaded + call("readelf", "-d", libraries / "libpidnet.so")
    for engine in (cpu_engine, packaged_onnx):
        assert_right_areas(program, engine, env=env)
    for plugin in ("cpu_plugin", "onnx_frontend"):
        next(libraries.glob(f"pidnet/*{plugin}*")).unlink()
        line = [programs / "run", packaged_onnx, "", "0"]
        done = subprocess.run(line, env=env, capture_output=True, text=True, check=False)
        assert f"{plugin}.so is missing" in done.stderr


@needs_native
def test_the_static_library_needs_nothing_beside_it_not_even_proc(programs, cpu_engine):
    options = "-DBUILD_SHARED_LIBS=OFF", "-DCMAKE_CXX_FLAGS=-Werror", "-DPIDNET_TENSORRT=OFF"
    call("cmake", "-S", ROOT / "engines", "-B", "build", *options)
    call("cmake", "--build", "build", "-j2")
    call("cmake", "--install", "build", "--prefix", prefix := Path("prefix").absolute())
    call("cmake", "-S", ROOT / "engines/examples/c", "-B", "app", f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", "app")
    shutil.rmtree(prefix)
    assert_right_areas("app/areas", cpu_engine, env={})

    # A root folder that holds only the program, the system's libraries and the engine.
    needed = [word for word in call("ldd", "app/areas").split() if word.startswith("/")]
    for file in (*needed, str(cpu_engine)):
        (copy := Path("app", file[1:])).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    Path("app/tmp").mkdir(exist_ok=True)
    if os.geteuid() == 0:
        assert_right_areas("/areas", cpu_engine, shutil.which("chroot"), "app", env={})


def test_the_example(programs, packaged_onnx):
    save(image := street_scene((100, 150)), "in.ppm")
    assert "road" in call(programs / "example" / "segment", packaged_onnx, "in.ppm", "out.pgm")
    with Segmenter(packaged_onnx) as segmenter, Image.open("out.pgm") as mask:
        assert (np.asarray(mask) == segmenter.predict(image).mask).mean() >= 0.999


@needs_native
def test_misuse_is_an_error(programs, cpu_engine):
    Path("in").write_bytes(bytes(48))
    Path("nothing").touch()
    for image, words in (
        ((0, 4, 0, "rgb", "in"), "no pixels"),
        ((-4, 4, 0, "rgb", "in"), "no pixels"),
        ((20_000, 20_000, 0, "rgb", "in"), "limit"),
        ((4, 4, 4, "rgb", "in"), "stride"),
        ((4, 4, 0, "rgb", "nothing"), "null"),
        ((4, 4, 0, "device", "in"), "host memory"),
    ):
        assert words in error_of(programs, cpu_engine, *image)
    assert "not int8" in error_of(programs, cpu_engine, precision="int8")
    assert "threads" in error_of(programs, cpu_engine, threads=-1)


@needs_native
def test_bad_files_are_errors(programs, cpu_engine, packaged_onnx, small_plan):
    assert "No such file" in error_of(programs, "absent.onnx")
    assert "directory" in error_of(programs, ".")
    assert "is not a plan" in error_of(programs, save(street_scene((8, 8)), "a.png"))
    rng = random.Random(0)
    for source in (cpu_engine, packaged_onnx):
        data = source.read_bytes()
        for length in (0, 8, 40, rng.randrange(len(data))):
            Path("cut").write_bytes(data[:length])
            assert "cut" in error_of(programs, "cut")

    rest = cpu_engine.read_bytes()[72:].replace(b'"needs":["avx2"', b'"needs":["avx9"', 1)
    Path("other.cpu").write_bytes(engine_file.MAGIC + sha256(rest).encode() + rest)
    assert "avx9" in error_of(programs, "other.cpu")

    model = onnx.load(packaged_onnx)
    [card] = model.metadata_props
    for old, new, words in (
        ('"format_version":2', '"format_version":2.5', "no such format version"),
        ('"palette":[[128', '"palette":[[300', "colours from 0 to 255"),
        ('"format_version":2', '"format_version":3', "reads versions 1 to 2; upgrade"),
        ('"size":[360', '"size":[352', "does not describe"),
        ('"classes":[', '"classes":[1,', "damaged"),
    ):
        text, card.value = card.value, card.value.replace(old, new, 1)
        onnx.save(model, "changed.onnx")
        assert words in error_of(programs, "changed.onnx")
        card.value = text
    del model.metadata_props[:]
    onnx.save(model, "changed.onnx")
    assert "no card" in error_of(programs, "changed.onnx")

    Path("in").write_bytes(bytes(48))
    broken = damage(packaged_onnx, "nan.onnx", lambda w: w * np.nan, "head.scores.conv.weight")
    assert "NaN" in error_of(programs, broken, 4, 4, 0, "rgb", "in")

    Path("a.plan").write_bytes(small_plan.read_bytes()[:-1])
    assert "no card" in error_of(programs, "a.plan")
    shutil.copy(f"{small_plan}.json", "a.plan.json")
    assert "does not match" in error_of(programs, "a.plan")


@pytest.mark.no_gpu
def test_a_plan_says_what_it_needs(programs, small_plan):
    message = error_of(programs, small_plan)
    assert "-DPIDNET_TENSORRT=ON" in message or "needs an NVIDIA GPU" in message


@pytest.mark.gpu
def test_a_plan_agrees_with_python(programs, packaged_onnx):
    plan = build_engine(packaged_onnx, "s.plan", precision="fp16").path
    if "built without TensorRT" in run(programs, plan).stderr:
        pytest.skip("needs TensorRT's headers")
    assert_agrees(programs, plan, plan, "tensorrt")


def test_the_gpu_path_on_an_emulated_driver(emulated_driver):
    source = ROOT / "engines" / "src"
    ptx = (ROOT / "pidnet_deploy" / "imaging" / "pipeline.ptx").read_text()
    header = (source.parent / "cmake" / "pipeline_ptx.hpp.in").read_text().replace("@ptx@", ptx)
    Path("pipeline_ptx.hpp").write_text(header)
    parts = [
        ROOT / "tests/cpp/emulated",
        *(source / n for n in "gpu driver card frame mask preprocess tiles workers".split()),
    ]
    Path("all.cpp").write_text("".join(f'#include "{part}.cpp"\n' for part in parts))
    includes = ["-I.", f"-I{source}", f"-I{source.parent / 'include'}", "-isystem", cuda_headers()]
    call(
        "g++", "-std=c++17", "-Wall", "-Wextra", "-Werror", *SANITIZE, *includes, "all.cpp", "-ldl"
    )
    # The emulator keeps its streams for ever. The program checks that device memory is freed.
    call(
        "./a.out",
        env=os.environ
        | {"LD_LIBRARY_PATH": str(emulated_driver), "ASAN_OPTIONS": "detect_leaks=0"},
    )


@pytest.mark.skipif(not TENSORRT, reason="set TensorRT_ROOT to a folder with NVIDIA's include/")
def test_the_tensorrt_backend_compiles():
    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    includes = ["-isystem", f"{TENSORRT}/include", "-isystem", cuda / "include"]
    source = [f"-I{ROOT}/engines/include", ROOT / "engines" / "src" / "tensorrt.cpp"]
    call("g++", "-std=c++17", "-Wall", "-Wextra", "-Werror", "-c", *includes, *source)
    assert Path("tensorrt.o").exists()


def test_a_head_with_one_output_is_thresholded(programs):
    weights = one_output.checkpoint("w.safetensors")
    new = export_onnx(weights, "new.onnx", classes=["road"], size=(360, 480)).path
    for model in (new, one_output.as_released_in_0_2(new, "old.onnx")):
        assert_agrees(programs, model, new, "openvino", sizes=[(360, 480)])
