import os
import shutil
import subprocess
import sys

import pytest

from pidnet_deploy.kernels import ptx
from tests.support import ROOT


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_gpu_pipeline_on_an_emulated_driver(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    source = ROOT / "tests" / "emulator" / "driver.cpp"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-I{ptx.SOURCE.parent}"]
    subprocess.run(
        ["g++", *flags, "-Wl,-soname,libcuda.so.1", source, "-o", "libcuda.so.1"], check=True
    )
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "tests/gpu/test_pipeline.py",
        ],
        cwd=ROOT,
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PIDNET_EMULATED_GPU": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="loads NVRTC by its Linux name")
def test_the_shipped_ptx_is_current():
    assert ptx.PTX.read_bytes() == ptx.compile_ptx(), "run `make ptx`"
