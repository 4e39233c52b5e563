"""The weights that come with the package."""

import json
import re
from pathlib import Path

import msgspec
import onnx
import pytest
import safetensors.torch
import torch

from pidnet_deploy import Segmenter, export_onnx, load_model
from pidnet_deploy.data.reader import open_dataset
from pidnet_deploy.evaluation.bench import bench
from pidnet_deploy.evaluation.comparison import compare
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.evaluation.predictors import Runner
from pidnet_deploy.training.recipe import resolve_recipe
from tests.support import PACKAGED_FILE, ROOT, command, refused


@pytest.mark.no_gpu
def test_the_three_commands_as_typed(capsys):
    assert command("export", "--variant", "s", "--onnx") == 0
    said = capsys.readouterr().out
    for text in (said, onnx.load("pidnet_s.onnx").doc_string):
        assert re.search("(?s)demonstration weights.*non-commercial.*--weights cityscapes", text)
    assert "360x480" in said
    assert command("build_engine", "--fp16") == 0
    assert "--engine pidnet_s.onnx" in refused(capsys, "bench", "--engine", "pidnet_s.plan")
    assert command("bench", "--engine", "pidnet_s.onnx", "--seconds", 0) == 0


def test_they_are_fp16_and_name_their_recipe():
    floats = [
        t for t in safetensors.torch.load_file(PACKAGED_FILE).values() if t.is_floating_point()
    ]
    assert {tensor.dtype for tensor in floats} == {torch.float16}
    recipe = resolve_recipe("camvid-demo-finish", variant="s", weights="last.safetensors").public()
    assert load_model("camvid").card.recipe == json.loads(msgspec.json.encode(recipe))


def test_they_score_what_their_model_card_says(packaged_onnx, shared):
    report = bench(packaged_onnx, shared / "camvid", seconds=0)
    rows = dict(
        re.findall(
            r"(?m)^\| \**(\w+)\** \| \**([\d.]+)", (ROOT / "models" / "camvid_s.md").read_text()
        )
    )
    assert {**report.iou, "mIoU": report.miou} == pytest.approx(
        {k: float(v) for k, v in rows.items()}, abs=0.06
    )
    reference = json.loads(Path(shared, "reference", "camvid_s.json").read_text())
    assert report.miou >= reference["miou"] + 2


def test_the_compressed_weights_score_what_their_card_says(shared):
    file = export_onnx("camvid-fast")
    engine, card = Runner(Segmenter(file), file), file.card
    scores = compare(EvalSet(open_dataset(shared / "camvid"), card, card.size), engine, engine)
    text = (ROOT / "models" / "camvid_fast.md").read_text().replace("*", "")
    expected = {k: float(v) for k, v in re.findall(r"(?m)^\| (\w+) \| ([\d.]+) \|", text)}
    found = {name: each.iou for name, each in scores.result().classes.items()}
    assert found | {"mIoU": scores.result().miou} == pytest.approx(expected, abs=0.06)
    assert "non-commercial" in card.notice()
