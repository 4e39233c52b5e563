"""The parts of `make test-gpu` that can be run with no GPU."""

import json
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from benchmarks import gpu, gpu_peers
from pidnet_deploy import load_model
from pidnet_deploy.evaluation.machine import this_machine

FIGURES = """
import os, pathlib
pathlib.Path(os.environ["PIDNET_FIGURES"]).write_text('{"ms": 1, "versions": {"triton": "3"}}')
os._exit(139)
"""


def test_a_crash_or_a_hang_costs_only_its_own_stage(monkeypatch):
    codes = {"crash": FIGURES, "hang": "import time; time.sleep(60)", "fine": "print('done')"}
    stages = {
        n: (1 if n == "hang" else 60, [sys.executable, "-c", code]) for n, code in codes.items()
    }
    monkeypatch.setattr(gpu, "STAGES", stages)
    monkeypatch.setattr(gpu, "this_machine", lambda device: this_machine())
    monkeypatch.setattr(sys, "argv", ["gpu", ".", "-o", "gpu.json"])
    assert gpu.main() == 1
    results = json.loads(Path("gpu.json").read_text())
    crash, hang, fine = results["stages"].values()
    assert (crash["figures"], hang["status"]) == ({"ms": 1}, "ran out of time")
    assert (fine["status"], fine["output"]) == ("passed", ["done"])
    assert results["machine"]["versions"]["triton"] == "3"


@pytest.mark.no_gpu
def test_the_usual_tensorrt_pipelines_plan_builds():
    file = gpu_peers.plain_onnx("random", "s", (64, 96), Path("half.onnx"))
    card = replace(load_model("random").card, size=(64, 96), batch=1, precision="fp16")
    assert gpu_peers.tensorrt_plan(file, card, None)[1].startswith(b"vtrt")
