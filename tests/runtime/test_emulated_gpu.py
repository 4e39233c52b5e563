import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pidnet_deploy.imaging import ptx
from tests.support import ROOT


def test_the_gpu_pipeline_on_an_emulated_driver(emulated_driver):
    pytest.importorskip("tensorrt_rtx")
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "tests/runtime/gpu/test_pipeline.py",
            "tests/runtime/gpu/test_benchmarks.py",
            "tests/runtime/gpu/test_captures.py",
            "tests/runtime/gpu/test_examples.py",
            "-k",
            "not pycuda",
        ],
        cwd=ROOT,
        env=os.environ | {"LD_LIBRARY_PATH": str(emulated_driver), "PIDNET_EMULATED_GPU": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="loads NVRTC by its Linux name")
def test_the_shipped_ptx_is_current():
    with ThreadPoolExecutor(1) as pool:  # NVRTC leaves its thread in the C locale
        assert ptx.PTX.read_bytes() == pool.submit(ptx.compile_ptx).result(), "run `make ptx`"
