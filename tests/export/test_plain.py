from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch.jit._serialization import load

from pidnet_deploy import CheckError, export_onnx, load_model
from pidnet_deploy.artifacts.card import parse_card
from pidnet_deploy.export import plain
from tests.support import command, refused

X = np.random.default_rng(0).normal(size=(1, 3, 90, 131)).astype(np.float32)


def assert_right(logits):
    with torch.inference_mode():
        expected = load_model("camvid-fast")(torch.from_numpy(X))
    np.testing.assert_allclose(logits, expected, atol=1e-3)


def export(format, *options):
    return command("export", "--weights", "camvid-fast", "--format", format, *options)


def test_plain_onnx(capsys):
    assert export("plain-onnx", "--size", "90x131", "-o", "a.onnx") == 0
    assert "0.485, 0.456, 0.406" in capsys.readouterr().out
    assert_right(onnxruntime.InferenceSession("a.onnx").run(None, {"input": X})[0])
    assert "--format" in refused(capsys, "bench", "--engine", "a.onnx")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_runs_at_any_size_and_overwrites_no_checkpoint(capsys):
    for _ in range(2):
        assert export("torchscript", "-o", "a.pt") == 0
    extra = {"card.json": ""}
    assert_right(load("a.pt", _extra_files=extra)(torch.from_numpy(X)))
    assert parse_card(extra["card.json"], "a.pt").classes[0] == "sky"
    torch.save({"weight": torch.ones(1)}, "mine.pt")
    assert "overwrite" in refused(capsys, "export", "--format", "torchscript", "-o", "mine.pt")


@pytest.mark.parametrize(("format", "variant"), [("plain-onnx", "s"), ("ncnn", "bisenet-r18")])
def test_other_shapes_and_networks_pass_the_check(format, variant):
    size = (70, 100) if format == "ncnn" else "dynamic"
    assert export_onnx("random", variant=variant, format=format, size=size).error < 1e-3


def test_ncnn(capsys):
    ncnn = pytest.importorskip("ncnn")
    assert export("ncnn", "--size", "90x131", "-o", "a.param") == 0
    net = ncnn.Net()
    net.opt.use_bf16_storage = net.opt.use_fp16_storage = net.opt.use_fp16_packed = False
    assert net.load_param("a.param") == net.load_model("a.bin") == 0
    with net.create_extractor() as extractor:
        extractor.input("in0", ncnn.Mat(X[0]).clone())
        assert_right(np.array(extractor.extract("out0")[1])[None])
    Path("mine.bin").write_text("a file of the user's")
    for options, words in (
        (("-o", "mine.param"), "overwrite mine.bin"),
        (("-o", "b.bin"), ".param"),
        (("--size", "dynamic"), "one size"),
        (("--fp16",), "FP32"),
    ):
        assert words in refused(capsys, "export", "--format", "ncnn", *options)


def test_a_wrong_conversion_is_not_written(monkeypatch):
    real = plain.fuse

    def damaged(model):
        (fused := real(model)).head.scores.conv.bias[0] += 1
        return fused

    monkeypatch.setattr(plain, "fuse", damaged)
    with pytest.raises(CheckError, match="nothing was written"):
        export_onnx("camvid-fast", format="torchscript", size=(64, 64))
    assert not [*Path().iterdir()]
