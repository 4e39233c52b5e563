"""Damaged engines fail the gate, and correct ones pass it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from pidnet_deploy import CheckError, Segmenter, export_onnx, load_model, save_model
from pidnet_deploy.artifacts.classes import CAMVID
from pidnet_deploy.codegen.target import host
from pidnet_deploy.data.reader import open_dataset
from pidnet_deploy.evaluation.bench import bench
from pidnet_deploy.evaluation.budget import Budget
from pidnet_deploy.evaluation.comparison import Comparator, Prediction
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.evaluation.gate import GATES
from tests.damages import BICYCLIST, DAMAGES, PEDESTRIAN, Graph, lost_class
from tests.support import command, refused, save

pytestmark = [pytest.mark.xdist_group("gate"), pytest.mark.usefixtures("untimed")]
PRECISIONS = ["fp32", "fp16", "int8"] + (["bf16"] if host().has("avx512bf16") else [])


def subset(shared, root, frames, folders=("val", "valannot")):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        for file in sorted((shared / "camvid" / folder).iterdir())[frames]:
            (root / folder / file.name).symlink_to(file)
    return root


@pytest.fixture(scope="module")
def engines(shared, packaged_onnx, tmp_path_factory):
    root = tmp_path_factory.mktemp("engines")
    calib = subset(shared, root / "calib", slice(None, None, 24), ["train"])
    return {
        "fp32": packaged_onnx,
        "bf16": packaged_onnx,
        "fp16": export_onnx(path=root / "fp16.onnx", precision="fp16").path,
        "int8": export_onnx(path=root / "int8.onnx", precision="int8", calib=calib).path,
    }


@pytest.fixture(scope="module")
def data(shared, tmp_path_factory):
    root, frames = tmp_path_factory.mktemp("data"), slice(10, None, 60)
    unlabelled = subset(shared, root / "photos", frames, ["val"])
    return {"none": None, "photos": unlabelled, "labels": subset(shared, root / "both", frames)}


def run(engine, precision, data, **options):
    asked = {"precision": "bf16"} if precision == "bf16" else {}
    return bench(engine, data, device="cpu", **asked, **options)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("damage", DAMAGES, ids=lambda damage: damage.__name__)
def test_each_damage_fails_with_and_without_data(engines, data, damage, precision):
    graph = Graph(engines[precision])
    damage(graph, np.random.default_rng(PRECISIONS.index(precision)))
    graph.save("bad.onnx")
    for kind, folder in data.items():
        try:
            failures = "; ".join(run("bad.onnx", precision, folder).failures)
        except CheckError as error:
            failures = str(error)
        expected = {"lost_class": "pedestrian", "swapped_classes": "pedestrian", "shift": "shifted"}
        assert failures, kind
        assert expected.get(damage.__name__, "") in failures, kind


@pytest.mark.parametrize("precision", PRECISIONS)
def test_correct_engines_pass_with_and_without_data(engines, data, precision):
    for folder in data.values():
        assert run(engines[precision], precision, folder).failures == []


def test_only_the_damaged_classes_are_named(engines, capsys):
    graph = Graph(engines["fp32"])
    graph.lower_bias([PEDESTRIAN, BICYCLIST], 1000)
    assert command("bench", "--engine", graph.save("bad.onnx"), "--device", "cpu") == 1
    assert run("bad.onnx", "fp32", None, max_logit_error=1e4).passed  # as its masks are right
    verdict = capsys.readouterr().out.splitlines()[-1]
    assert {name for name in CAMVID if f" {name}" in verdict} == {"pedestrian", "bicyclist"}


def test_the_files_own_mask_is_checked_too(engines):
    graph = Graph(engines["fp32"])
    graph.change("output.taps", "", lambda taps: taps[::-1])
    with pytest.raises(CheckError, match="does not follow from its logits"):
        run(graph.save("bad.onnx"), "fp32", None)


def test_a_saved_baseline_carries_the_logits(engines):
    assert run(engines["fp32"], "fp32", None, save_baseline="b.zip").passed
    assert run(engines["int8"], "int8", None, baseline="b.zip").passed
    lost_class(graph := Graph(engines["int8"]), np.random.default_rng(0))
    assert "pedestrian" in run(graph.save("bad.onnx"), "int8", None, baseline="b.zip").failures[-1]


@pytest.fixture(scope="module")
def validation(shared, engines):
    """`validation(engine)(frames)` compares an engine with FP32 on some frames of CamVid val."""
    card = load_model("camvid").card
    examples = [*EvalSet(open_dataset(shared / "camvid"), card, (1, 1))]

    def masks(model, **options):
        with Segmenter(model, device="cpu", **options) as segmenter:
            return [Prediction(r.mask) for r in segmenter.stream(c.image for c in examples)]

    def comparing(model, **options):
        result = masks(model, **options)

        def compare(frames, labels=True):
            comparator = Comparator(card.classes, (360, 480), 8)
            for n in frames:
                comparator.add(result[n], expected[n], examples[n].labels if labels else None)
            return comparator.result()

        return compare

    expected = masks(engines["fp32"])
    return comparing


def windows(length, step=1):
    return [range(start, start + length) for start in range(0, 102 - length, step)]


def test_a_few_frames_do_not_prove_a_smaller_size(validation):
    compare = validation("camvid", size=(296, 400))
    whole = compare(range(101))
    assert 1 < whole.miou_drop < 2
    gate = Budget(max_miou_drop=0.5).gate("int8", [*CAMVID], labels_decide=True)
    few = [*map(compare, windows(2, 2) + windows(4, 2) + windows(12, 6))]
    assert any(result.miou_drop < 0 for result in few)
    assert all(map(gate.failures, few))
    assert any("too few to prove" in gate.failures(result)[0] for result in few)
    covered = [low <= whole.miou_drop <= high for low, high in (f.miou_drop_interval for f in few)]
    assert np.mean(covered) >= 0.95
    assert not Budget(max_miou_drop=3).gate("int8", [*CAMVID], labels_decide=True).failures(whole)


def test_correct_int8_passes_on_any_dozen_frames(validation, engines):
    compare, rng = validation(engines["int8"]), np.random.default_rng(0)
    scattered = [sorted(rng.choice(101, 12, replace=False)) for _ in range(8)]
    assert [
        f for frames in windows(12, 6) + scattered for f in GATES["int8"].failures(compare(frames))
    ] == []
    notes = Budget(max_miou_drop=0.2).gate("int8", [*CAMVID]).notes
    assert any("too few to prove" in "".join(notes(compare(frames))) for frames in windows(2, 10))


def test_a_shrunken_class_fails_by_its_masks_alone(validation, engines):
    graph = Graph(engines["int8"])
    graph.lower_bias([PEDESTRIAN], 2)
    compare = validation(graph.save("bad.onnx"))
    unlabelled = compare(range(0, 101, 8), labels=False)
    assert unlabelled.agreement > 0.99
    assert "pedestrian keeps" in GATES["int8"].failures(unlabelled)[0]
    gate = Budget(max_miou_drop=1).gate("int8", [*CAMVID], labels_decide=True)
    [failure] = gate.failures(compare(range(101)))
    assert "for pedestrian" in failure


def test_against_compares_with_another_model(engines, data, trained, camvid_onnx, capsys):
    def check(engine, old, *more):
        line = ["--engine", engine, "--against", old, "--data", data["labels"], "--device", "cpu"]
        code = command("bench", *line, "--json", "r.json", *more)
        return code, code < 2 and json.loads(Path("r.json").read_text())

    code, report = check(camvid_onnx, engines["int8"])
    assert (code, report["against"], report["baseline"]["precision"]) == (1, "int8.onnx", "int8")
    assert report["miou_drop"] > 5
    loose = ["--max-miou-drop", 80, "--max-class-drop", 100]
    assert check(camvid_onnx, "camvid", *loose)[0] == 0
    [failure] = check(camvid_onnx, "camvid", *loose, "Sign=1")[1]["failures"]
    assert "for sign (limit 1)" in failure
    assert check(engines["int8"], engines["fp32"], "--min-miou", 60)[0] == 0
    assert (
        "must be at least 90"
        in check(engines["int8"], "camvid", "--min-miou", 90)[1]["failures"][0]
    )

    model, order = load_model("camvid"), np.roll(range(11), 3).tolist()
    for parameter in model.head.scores.conv.parameters():
        parameter.data = parameter.data[order]
    model.card = load_model(trained, classes=[[*CAMVID][n] for n in order]).card
    save_model(model, "reordered.safetensors")
    code, report = check(engines["fp32"], "reordered.safetensors")
    assert (code, report["agreement"] > 0.9999) == (0, True)
    assert check(engines["fp32"], "random")[0] == 2
    assert "classes that the engine lacks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda ids, rng: (ids + 1) % 11, "in another order (its "),
        (lambda ids, rng: rng.integers(0, 11, ids.shape), "chance scores"),
        (lambda ids, rng: ids[::-1], "labels do not fit"),
    ],
)
def test_labels_that_do_not_fit_are_bad_input(engines, data, capsys, change, cause):
    card = load_model("camvid").card
    for n, example in enumerate(EvalSet(open_dataset(data["labels"]), card, (1, 1))):
        save(example.image, f"d/images/{n}.png")
        save(change(example.labels, np.random.default_rng(n)).astype(np.uint8), f"d/masks/{n}.png")
    assert cause in refused(capsys, "bench", "--engine", engines["fp32"], "--data", "d")
    sizes = ["--size", "184x240", "24x32"]
    assert cause in refused(capsys, "deploy", "--data", "d", "--max-miou-drop", 0.5, *sizes)


def test_photos_beside_their_masks_are_labelled(engines, data, capsys):
    Path("d").mkdir()
    for sample in open_dataset(data["labels"]).samples:
        shutil.copy(sample.image, "d")
        mask = shutil.copy(sample.annotation.path, f"d/{sample.image.stem}_Mask.PNG")
    report, usual = (run(engines["fp32"], "fp32", folder) for folder in ("d", data["labels"]))
    assert (report.images, report.miou, report.data_sha256) == (2, usual.miou, usual.data_sha256)
    assert run(engines["fp32"], "fp32", data["photos"]).data_sha256 != usual.data_sha256
    Path(mask).rename(mask.replace("_Mask", ""))
    assert "looks like a mask" in refused(capsys, "bench", "--engine", "camvid", "--data", "d")
    Path(mask.replace("_Mask", "")).unlink()
    assert "has no mask" in refused(capsys, "bench", "--engine", "camvid", "--data", "d")
