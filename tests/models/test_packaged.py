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
from pidnet_deploy.evaluation.comparison import compare
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.evaluation.runners import Runner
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


@pytest.mark.parametrize(("name", "page"), [("camvid", "camvid_s"), ("camvid-fast", "camvid_fast")])
def test_they_score_what_their_model_card_says(name, page, shared):
    file = export_onnx(name)
    engine, card = Runner(Segmenter(file), file), file.card
    examples = EvalSet(open_dataset(shared / "camvid"), card, card.size)
    scores = compare(examples, engine, engine).result()
    text = (ROOT / "models" / f"{page}.md").read_text().replace("*", "")
    expected = {k: float(v) for k, v in re.findall(r"(?m)^\| (\w+) \| ([\d.]+) \|", text)}
    found = {name: each.iou for name, each in scores.classes.items()}
    assert found | {"mIoU": scores.miou} == pytest.approx(expected, abs=0.06)
    assert "non-commercial" in card.notice()
    reference = json.loads(Path(shared, "reference", "camvid_s.json").read_text())
    assert scores.miou >= reference["miou"] + 2
