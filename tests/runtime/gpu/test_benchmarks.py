"""The benchmarks' stages at a small size. test_emulated_gpu.py also runs this file with no GPU."""

import json
import logging
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks import gpu_stages
from benchmarks.gpu_headline import headline_rows
from pidnet_deploy import CheckError
from tests.runtime.gpu.conftest import EMULATED

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("open_on_gpu", ["cuda"], indirect=True)]


@pytest.fixture
def stage(open_on_gpu, monkeypatch):
    monkeypatch.setenv("PIDNET_FIGURES", "figures.json")
    monkeypatch.setenv("PIDNET_TEST_DATA", "")
    monkeypatch.setattr(gpu_stages, "TORCH_DEVICE", "cpu" if EMULATED else "cuda")
    monkeypatch.setattr(gpu_stages, "_STREAMED_FRAMES", 20)
    monkeypatch.setattr(gpu_stages, "_SECONDS", 0)
    monkeypatch.setattr(gpu_stages, "back_to_back", partial(gpu_stages.back_to_back, count=2))
    monkeypatch.setattr(logging.getLogger("pidnet_deploy.runtime.gpu.driver"), "filters", [])
    return gpu_stages.Stage("s", "96x128")


def test_the_first_stages_give_the_headline_rows(stage):
    settings = set()

    def note(module, inputs):
        settings.add((torch.backends.cudnn.benchmark, torch.backends.cudnn.conv.fp32_precision))

    stage.check()
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        stage.headline()
    assert settings == {(True, "tf32")}  # for the authors' pipeline and for their protocol
    done = {"status": "passed", "figures": json.loads(Path("figures.json").read_text())}
    rows = headline_rows({"check": done, "headline": done})
    assert [row.unit for row in rows if row.value > 0] == [" ms", " FPS", "x"]
    done["figures"]["latency_ms"]["host"]["busy"] = True
    assert headline_rows({"check": done, "headline": done}) == []


def test_the_check_sees_a_stream_that_repeats_a_mask(stage, monkeypatch):
    first = stage.ours.predict(stage.frame)
    monkeypatch.setattr(stage.ours, "stream", lambda frames: [first] * len(frames))
    with pytest.raises(CheckError, match=r"for: stream$"):
        stage.check()
