"""The parts of `make test-gpu` that can be run with no GPU."""

import json
import sys
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from benchmarks import gpu, gpu_peers
from benchmarks.gpu_headline import AUTHORS, OURS, compiled
from pidnet_deploy import load_model
from pidnet_deploy.evaluation.machine import this_machine
from tests.support import ROOT, python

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


def reporting(**figures):
    return f"import os; open(os.environ['PIDNET_FIGURES'], 'w').write({json.dumps(figures)!r})"


def in_turns(peer, ms):
    return {OURS: {"p50": 1.0}, peer: {"p50": ms}}


@pytest.fixture
def run(monkeypatch):
    """Runs the script with these programs as its stages, and returns its exit code and its file."""
    monkeypatch.setattr(gpu, "this_machine", lambda device: this_machine())

    def run_script(codes, *arguments):
        stages = {
            name: (1 if "sleep" in code else 60, [sys.executable, "-c", code])
            for name, code in codes.items()
        }
        monkeypatch.setattr(gpu, "STAGES", stages)
        monkeypatch.setattr(sys, "argv", ["gpu", "-o", "gpu.json", *arguments])
        return gpu.main(), json.loads(Path("gpu.json").read_text())

    return run_script


HEADLINE = reporting(network_ms=0.4, stream_fps={"host": 1500}, in_turns_ms=in_turns(AUTHORS, 30))


def test_the_headline_is_saved_before_a_slow_peer_and_a_later_run_adds_to_it(run, capsys):
    worker = "import time; time.sleep(2); open('late', 'w')"
    slow = (
        f"import os, shutil, subprocess, sys; os.chdir({str(Path.cwd())!r});"
        f"shutil.copy('gpu.json', 'early'); subprocess.run([sys.executable, '-c', {worker!r}])"
    )
    code, results = run({"check": "", "headline": HEADLINE, "max-autotune": slow})
    assert (code, results["stages"]["max-autotune"]["status"]) == (1, "ran out of time")
    rows = json.loads(Path("early").read_text())["headline"]
    assert [(row["value"], row["met"]) for row in rows] == [(0.4, True), (1500, False), (30, True)]
    assert "1,500.00 FPS (goal 2,000 FPS, MISSED)" in capsys.readouterr().out

    tuned = reporting(in_turns_ms=in_turns(compiled("max-autotune"), 2.5))
    code, results = run({"check": "1 / 0", "headline": "1 / 0", "max-autotune": tuned}, "--resume")
    assert (code, [row["value"] for row in results["headline"]]) == (0, [0.4, 1500, 30, 2.5])
    time.sleep(1.5)
    assert not Path("late").exists()  # the peer's worker was ended with it


def test_nothing_is_timed_or_headlined_after_a_failed_check(run, capsys):
    code, results = run({"check": "1 / 0", "headline": HEADLINE, "tests": ""})
    statuses = [stage["status"] for stage in results["stages"].values()]
    assert statuses == ["failed with exit code 1", "not run: the check has not passed", "passed"]
    assert (code, results["headline"]) == (1, [])
    assert "ZeroDivisionError" in capsys.readouterr().out


def test_figures_of_other_code_are_kept_and_not_headlined(run, monkeypatch):
    codes = {"check": "", "headline": HEADLINE}
    assert run(codes)[1]["headline"]
    monkeypatch.setattr(gpu.cache, "source_hash", lambda: "changed")
    _, results = run(codes, "--only", "check")
    assert (results["headline"], [*results["stages"]]) == ([], ["check", "headline"])


def test_tests_are_skipped_without_pytest(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pytest", None)
    code, results = run({"check": "", "tests": "1 / 0"})
    assert (code, results["stages"]["tests"]["status"]) == (0, "skipped: needs pytest")


def test_the_script_names_all_that_it_lacks_and_needs_no_other_runtime():
    done = python("import benchmarks.gpu", without=["msgspec", "platformdirs"], cwd=ROOT)
    assert done.stderr.startswith("The GPU benchmarks need msgspec, platformdirs")
    others = ["onnxruntime", "onnxsim", "openvino", "pytest", "tensorrt_rtx"]
    done = python("import benchmarks.gpu, benchmarks.gpu_stages", without=others, cwd=ROOT)
    assert done.returncode == 0, done.stderr


@pytest.mark.no_gpu
def test_the_usual_tensorrt_pipelines_plan_builds():
    file = gpu_peers.plain_onnx("random", "s", (64, 96), Path("half.onnx"))
    card = replace(load_model("random").card, size=(64, 96), batch=1, precision="fp16")
    assert gpu_peers.tensorrt_plan(file, card, None)[1].startswith(b"vtrt")
