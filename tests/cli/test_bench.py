import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from pidnet_deploy.imaging.scene import street_scene
from tests.support import command, refused, save


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--data", "nowhere"], "does not exist"),
        (["--data", "empty"], "holds no images"),
        (["--data", "cut"], "cut/a.png"),
        (["--data", "uneven"], "is 3x3, and its image is 8x8"),
        (["--max-miou-drop", "nan"], "--max-miou-drop"),
        (["--split", "val"], "needs --data"),
        (["--max-miou-drop", "0.1"], "needs labels"),
        (["--json", "uneven/masks/a.png"], "overwrite the image"),
        (["--json", "m.onnx"], "overwrite"),
    ],
)
def test_bad_input_keeps_earlier_results(small_onnx, capsys, arguments, cause):
    shutil.copy(small_onnx, "m.onnx")
    Path("empty").mkdir()
    cut = save(street_scene((50, 50)), "cut/a.png")
    cut.write_bytes(cut.read_bytes()[:200])
    save(street_scene((8, 8)), "uneven/images/a.png")
    save(np.zeros((3, 3), np.uint8), "uneven/masks/a.png")
    for name in ("r.json", "b.zip"):
        Path(name).write_text("earlier")
    outputs = ["--json", "r.json", "--save-baseline", "b.zip"]
    assert cause in refused(capsys, "bench", "--engine", "m.onnx", *outputs, *arguments)


@pytest.mark.parametrize(
    "mistake", [["--data", "nowhere"], ["--max-miou-drop", "half"], ["--what"]]
)
def test_a_run_that_fails_leaves_no_earlier_verdict(small_onnx, untimed, mistake):
    arguments = ["--engine", small_onnx, "--json", "r.json", "--report", "--device", "cpu"]
    assert command("bench", *arguments) == 0
    earlier = {f"{file}.previous": file.read_bytes() for file in Path().iterdir()}
    assert json.loads(earlier["r.json.previous"])["schema_version"] == 1
    assert command("bench", *mistake, *arguments) == 2
    assert {file.name: file.read_bytes() for file in Path().iterdir()} == earlier
    assert command("bench", *arguments) == 0
    assert {file.name for file in Path().iterdir()} == {"r.json", "report.html"}
