import json
import os
from pathlib import Path

import numpy as np
import pytest

from pidnet_deploy import Segmenter, export_onnx, load_model, save_model
from pidnet_deploy.artifacts.classes import CAMVID, CAMVID_AUTHORS
from pidnet_deploy.data.reader import open_dataset
from pidnet_deploy.evaluation.confusion import Confusion
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.imaging.scene import street_scene
from tests.support import CPU_BACKENDS, command, damage, python, refused, save

QUICK = ["--seconds", "0", "--device", "cpu"]


def bench(*arguments):
    code = command("bench", *arguments, *QUICK, "--json", "r.json")
    return code, json.loads(Path("r.json").read_text())


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_each_backend_scores_what_the_authors_code_does(shared, camvid_onnx, backend):
    expected = json.loads((shared / "reference" / "camvid_s.json").read_text())
    with Segmenter(camvid_onnx, backend=backend, device="cpu") as segmenter:
        examples, scores = (
            EvalSet(open_dataset(shared / "camvid"), segmenter.card, (1, 1)),
            Confusion(11),
        )
        for example in examples:
            scores.add(example.labels, segmenter.predict(example.image).mask)
    assert scores.miou() == pytest.approx(expected["miou"], abs=0.02)
    iou = dict(zip(examples.names, scores.iou(), strict=True))
    assert iou == pytest.approx(expected["iou"], abs=0.02)


def test_the_report_and_a_saved_baseline_on_a_target_without_torch(camvid_onnx, few_camvid, capsys):
    arguments = ["--engine", camvid_onnx, "--data", few_camvid]
    code, report = bench(*arguments, "--save-baseline", "b.zip")
    assert (code, report["precision"], report["baseline"]["backend"]) == (0, "fp32", "torch")
    assert report["agreement"] >= 0.9999
    for model in (report, report["baseline"]):
        assert (
            0
            < model["latency_ms"]["p50"]
            <= model["latency_ms"]["p90"]
            <= model["latency_ms"]["p99"]
        )
        assert [*model["phases_ms"]] == ["preprocess", "transfers", "network", "mask"]
        assert model["memory"]["host_mib"] > 50
        assert model["miou"] == pytest.approx(np.mean([*model["iou"].values()]))
    out = capsys.readouterr().out
    for fact in (
        "360x480 image in host memory",
        report["machine"]["cpu"],
        "torch 2.",
        "sky",
        "PASS",
    ):
        assert fact in out

    main = "from pidnet_deploy.cli.bench import main; sys.exit(main(sys.argv[1:]))"
    done = python(
        main, *arguments, *QUICK, "--baseline", "b.zip", "--json", "t.json", without=["torch"]
    )
    assert done.returncode == 0, done.stderr
    target = json.loads(Path("t.json").read_text())
    assert (target["baseline"], target["agreement"]) == (report["baseline"], report["agreement"])
    done = python(main, *arguments, *QUICK, without=["torch"])
    assert (done.returncode, "--save-baseline" in done.stderr) == (2, True)

    saved = ["--baseline", "b.zip", *QUICK]
    assert "holds no mask" in refused(capsys, "bench", "--engine", camvid_onnx, *saved)
    assert "other weights" in refused(capsys, "bench", "--engine", "random", *saved)
    damage(camvid_onnx, "bad.onnx", lambda weight: weight[::-1])
    assert command("bench", "--engine", "bad.onnx", "--data", few_camvid, *saved) == 1
    Path("b.zip").write_bytes(Path("b.zip").read_bytes()[:2000])
    assert "damaged" in refused(capsys, "bench", *arguments, *saved)


def test_damaged_weights_fail_the_gate(camvid_onnx, few_camvid, capsys):
    noise = np.random.default_rng(0)
    damage(camvid_onnx, "bad.onnx", lambda weight: weight * noise.normal(1, 0.2, weight.shape))
    code, report = bench("--engine", "bad.onnx", "--data", few_camvid)
    assert (code, report["passed"]) == (1, False)
    assert "FAIL" in capsys.readouterr().out


def test_without_labels_there_is_no_miou(small_onnx, capsys):
    code, report = bench("--engine", small_onnx, "--min-agreement", "0.999")
    assert (code, report["miou"], report["baseline"]["miou"]) == (0, None, None)
    out = capsys.readouterr().out
    assert all(fact in out for fact in ("mIoU needs labels", "drawn street scene", "RANDOM"))


def test_weights_are_found_by_hash(capsys):
    save_model(load_model("random"), "w.safetensors")
    export_onnx("w.safetensors", "m.onnx", size=(64, 64))
    save(street_scene((70, 90)), "images/a.png")
    os.rename("w.safetensors", "moved.safetensors")
    arguments = ["--engine", "m.onnx", "--data", "images", "--min-agreement", "0.999"]
    assert "pass --weights" in refused(capsys, "bench", *arguments)
    save_model(load_model("random", "m"), "w.safetensors")
    assert "replaced" in refused(capsys, "bench", *arguments)
    assert "not from" in refused(capsys, "bench", *arguments, "--weights", "w.safetensors")
    code, report = bench(*arguments, "--weights", "moved.safetensors")
    assert (code, report["images"], report["miou"]) == (0, 1, None)


def test_the_authors_class_order_on_segnets_masks(trained, few_camvid, capsys):
    model = load_model(trained)
    order = [[*CAMVID].index(name) for name in CAMVID_AUTHORS]
    for parameter in model.head.scores.conv.parameters():
        parameter.data = parameter.data[order]
    save_model(model, "authors.safetensors")
    arguments = ["--engine", "authors.safetensors", "--data", few_camvid]
    assert "pass --classes camvid-authors" in refused(capsys, "bench", *arguments, *QUICK)
    code, report = bench(*arguments, "--classes", "camvid-authors")
    assert (code, report["iou"]["road"] > 90) == (0, True)


def test_scales_and_flips_are_averaged_for_both_models(few_camvid, untimed):
    arguments = ["--engine", "camvid", "--data", sorted(few_camvid.glob("val/*"))[0]]
    code, report = bench(*arguments, "--scales", 0.25, 0.5, "--flip")
    assert (code, report["agreement"] > 0.9999) == (0, True)
    assert "averaged over scales 0.25, 0.5, mirrored too" in report["notes"][-1]
