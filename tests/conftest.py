import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

from pidnet_deploy import PidnetError, build_engine, export_onnx
from pidnet_deploy.core.errors import NO_TELEMETRY
from pidnet_deploy.evaluation import bench, performance, timing
from pidnet_deploy.evaluation.gate import Gate
from pidnet_deploy.evaluation.memory import MemoryUse
from pidnet_deploy.evaluation.timing import Latency
from pidnet_deploy.runtime.gpu.driver import count_gpus

os.environ.update(NO_TELEMETRY)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


@functools.cache
def has_gpu():
    try:
        return count_gpus() > 0
    except PidnetError:
        return False


if not has_gpu():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("no_gpu") and has_gpu():
        pytest.skip("tests a machine with no GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIDNET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _idle_machine(monkeypatch):
    """Tests run in parallel, which would mark every timing as busy."""
    monkeypatch.setattr(timing, "LoadMeter", type("Idle", (), {"busy": lambda _: False}))


@pytest.fixture
def untimed(monkeypatch):
    """Leave out the bench's timing and its new processes, for tests of its verdict."""
    latency = Latency.of([1.0])
    monkeypatch.setattr(performance, "measure", lambda calls, _: dict.fromkeys(calls, latency))
    monkeypatch.setattr(performance, "measure_memory", lambda *_: MemoryUse(None, None, None))
    monkeypatch.setattr(performance, "_time_phases", lambda *_: {})
    monkeypatch.setattr(bench, "time_stream", lambda *_: (1.0, False))


@pytest.fixture
def first_int8(monkeypatch):
    """Take the first INT8 graph. On tiny images, the search for blocks to keep in FP32 is long."""
    lenient = Gate(min_agreement=0, max_class_loss=1, max_logit_error=None, max_miou_drop=100)
    monkeypatch.setattr("pidnet_deploy.export.int8._TARGET", lenient)


_DATA = os.environ.get("PIDNET_TEST_DATA")
_DATA = _DATA and Path(_DATA).resolve()


@pytest.fixture(scope="session")
def shared():
    if not _DATA:
        pytest.skip("PIDNET_TEST_DATA is not set")
    return _DATA


@pytest.fixture(scope="session")
def trained(shared):
    return shared / "reference" / "camvid_s.pt"


@pytest.fixture(scope="session")
def camvid_onnx(trained, tmp_path_factory):
    return export_onnx(trained, tmp_path_factory.mktemp("camvid") / "s.onnx", size=(360, 480)).path


@pytest.fixture(scope="session")
def few_camvid(shared, tmp_path_factory):
    """Four of CamVid's validation images."""
    root = tmp_path_factory.mktemp("few")
    for folder in ("val", "valannot"):
        (root / folder).mkdir()
        for file in sorted((shared / "camvid" / folder).iterdir())[::30]:
            (root / folder / file.name).symlink_to(file)
    return root


@pytest.fixture(scope="session")
def small_onnx(tmp_path_factory):
    """Random weights at 64x96, which need no outside data."""
    return export_onnx("random", tmp_path_factory.mktemp("small") / "s.onnx", size=(64, 96)).path


@pytest.fixture(scope="session")
def dynamic_onnx(tmp_path_factory):
    path = tmp_path_factory.mktemp("dynamic") / "s.onnx"
    return export_onnx("random", path, size="dynamic", batch_size="dynamic").path


@pytest.fixture(scope="session")
def small_plan(small_onnx):
    return build_engine(small_onnx, precision="fp16").path


@pytest.fixture(scope="session")
def packaged_onnx(tmp_path_factory):
    return export_onnx(path=tmp_path_factory.mktemp("packaged") / "s.onnx").path


@pytest.fixture(scope="session")
def emulated_driver(tmp_path_factory):
    """A folder with a libcuda.so.1 that runs on the host."""
    if not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    folder, tests = tmp_path_factory.mktemp("driver"), Path(__file__).parent
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-I{tests.parent}/pidnet_deploy/imaging"]
    files = ["-Wl,-soname,libcuda.so.1", tests / "emulator" / "driver.cpp", "-o", "libcuda.so.1"]
    subprocess.run(["g++", *flags, *files], cwd=folder, check=True)
    return folder
