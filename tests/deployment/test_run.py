import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from pidnet_deploy.deployment import run
from pidnet_deploy.imaging.scene import street_scene
from tests.support import assert_sound_page, command, damage, refused, save

QUICK = ["--seconds", "0"]


def results(folder="deploy"):
    return json.loads(Path(folder, "results.json").read_text())


def modification_times():
    return {f.name: f.stat().st_mtime_ns for f in Path("deploy").glob("pidnet_*")}


@pytest.mark.no_gpu
def test_with_no_arguments_and_then_again(capsys):
    assert command("deploy", *QUICK) == 0
    out, found = capsys.readouterr().out, results()
    assert "demonstration weights" in out
    assert out.endswith(f"{found['code']}\n")
    names = {}
    exec(found["code"], names)
    with names["segmenter"] as segmenter:
        loaded = segmenter.backend, segmenter.precision, list(segmenter.size)
    assert loaded == (found["final"]["backend"], found["final"]["precision"], [360, 480])

    advice = f"pidnet-build-engine --cpu {found['chosen']['file']}\n"
    assert (advice in out) == (found["chosen"]["backend"] == "native")

    inside = [c for c in found["candidates"] if c["status"] in ("chosen", "inside")]
    assert found["chosen"] == min(inside, key=lambda c: c["figures"]["latency_ms"]["p50"])
    assert {c["backend"] for c in inside} >= {"openvino", "onnxruntime"}
    assert {c["status"] for c in found["candidates"] if c["precision"] == "int8"} == {"skipped"}
    plans = [c for c in found["candidates"] if c["status"] == "not measured"]
    assert {(c["precision"], c["mask"]) for c in plans} == {
        (precision, mask) for precision in ("fp32", "fp16") for mask in ("kernel", "graph")
    }
    for plan in plans:
        assert plan["note"] in out
        card = json.loads(Path(f"{plan['file']}.json").read_text())
        assert card["output"] == {"kernel": "logits", "graph": "mask"}[plan["mask"]]
        assert "its ONNX file" in refused(capsys, "bench", *shlex.split(plan["note"])[1:])
    assert_sound_page(
        "deploy/report.html", "PASS", "Built but not measured", "Latency against agreement"
    )

    before = modification_times()
    assert command("deploy", *QUICK) == 0
    assert (modification_times(), results()["candidates"]) == (before, found["candidates"])
    assert "Measuring" not in capsys.readouterr().err

    cut = Path(plans[0]["file"])
    cut.write_bytes(cut.read_bytes()[:-1])
    assert command("deploy", *QUICK) == 0
    assert {name for name, time in modification_times().items() if time != before[name]} == {
        cut.name,
        f"{cut.name}.json",
    }


def test_the_budget_decides_among_sizes_and_precisions(shared, first_int8, capsys):
    for split, step in (("train", 46), ("val", 34)):
        for folder in (split, f"{split}annot"):
            Path("<b>d", folder).mkdir(parents=True)
            for file in sorted((shared / "camvid" / folder).iterdir())[::step]:
                shutil.copy(file, Path("<b>d", folder))
    arguments = [
        *QUICK,
        "--data",
        "<b>d",
        "--device",
        "cpu",
        "--size",
        "64x96",
        "--size",
        "184x240",
    ]
    assert command("deploy", *arguments, "--max-miou-drop", "0") == 0
    strict = results()
    assert strict["chosen"]["size"] == strict["baseline"]["size"] == [184, 240]
    assert strict["final"]["miou_drop"] < 0.005
    assert strict["final"]["images"] == 3
    assert ["split train" in text for text in strict["data"].values()] == [True, True, False]
    assert any(c["figures"] for c in strict["candidates"] if c["precision"] == "int8")
    assert_sound_page("deploy/report.html", "PASS", "<b>d", "Latency against mIoU", "bicyclist")

    assert command("deploy", *arguments, "--max-miou-drop", "100") == 0
    loose = results()
    assert loose["chosen"]["size"] == [64, 96]
    assert loose["final"]["baseline"]["miou"] == strict["final"]["baseline"]["miou"]
    assert loose["final"]["miou_drop"] > 5
    assert "Measuring" not in capsys.readouterr().err.partition("Scoring")[2]


def test_nothing_fits_where_every_engine_is_wrong(monkeypatch, capsys):
    def export(weights, path, **options):
        damage(real(weights, path, **options).path, path, lambda values: values[::-1])

    real = run.export_onnx
    monkeypatch.setattr(run, "export_onnx", export)
    assert command("deploy", *QUICK, "--size", "64x96", "--device", "cpu") == 1
    assert "FAIL: nothing fits" in capsys.readouterr().out
    assert (results()["passed"], results()["chosen"]) == (False, None)
    assert_sound_page("deploy/report.html", "FAIL", "outside the budget")

    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "export_onnx", interrupted)
    assert command("deploy", "--weights", "random", "--size", "64x96") == 130
    assert not Path("deploy/report.html").exists()


def test_mistakes_are_refused_before_the_work(capsys):
    assert "labelled" in refused(capsys, "deploy", "--max-miou-drop", "1")
    assert "PIDNet-S only" in refused(capsys, "deploy", "--variant", "m")
    assert "does not exist" in refused(capsys, "deploy", "--data", "absent")
    assert "limit" in refused(capsys, "deploy", "--size", "20000x64")
    save(street_scene((40, 60)), "d/a.png").with_name("b.png").write_bytes(b"cut")
    assert "b.png" in refused(capsys, "deploy", "--data", "d")
    save(street_scene((40, 60)), "v/images/a.png")
    save(np.full((40, 60), 255, np.uint8), "v/masks/a.png")
    assert "void" in refused(capsys, "deploy", "--data", "v", "--max-miou-drop", "1")
    assert "not a folder" in refused(capsys, "deploy", "-o", "d/a.png")
