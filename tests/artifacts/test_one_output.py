"""A head with one output is a model of two classes, with its logit thresholded at 0."""

from pathlib import Path
from zipfile import ZipFile

import numpy as np
import onnxruntime
import pytest
import torch

from pidnet_deploy import PidnetError, Segmenter, build_engine, export_onnx, load_model, train
from pidnet_deploy.evaluation.bench import bench
from pidnet_deploy.imaging.reference import bilinear
from pidnet_deploy.imaging.scene import street_scene
from tests import one_output
from tests.support import CPU_BACKENDS, refused, save

pytestmark = pytest.mark.xdist_group("binary")
SIZE = (360, 480)
IMAGE = street_scene(SIZE)


@pytest.fixture(scope="module")
def expected():
    mask = bilinear(one_output.logit(IMAGE), SIZE, align_corners=True)[0] > 0
    assert 0.2 < mask.mean() < 0.8
    return mask


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return one_output.checkpoint(tmp_path_factory.mktemp("one") / "w.safetensors")


@pytest.fixture(scope="module", params=["fp32", "fp16", "int8"])
def exported(request, weights):
    calib = save(street_scene(SIZE, 1), weights.parent / "calib" / "a.png").parent
    options = {"calib": calib} if request.param == "int8" else {}
    path = weights.with_name(f"{request.param}.onnx")
    return export_onnx(
        weights, path, classes=["road"], size=SIZE, precision=request.param, **options
    )


@pytest.mark.parametrize("backend", [*CPU_BACKENDS, "torch"])
def test_a_checkpoint(weights, expected, backend):
    with Segmenter(weights, backend=backend, device="cpu") as segmenter:
        assert segmenter.classes == ("background", "foreground")
        assert (segmenter.predict(IMAGE).mask == expected).mean() > 0.9999


@pytest.mark.parametrize("names", [["road"], ["other", "road"]])
def test_mmsegmentations_names(names):
    meta = {"dataset_meta": {"classes": names}}
    torch.save({"state_dict": one_output.state_dict(), "meta": meta}, "w.pth")
    assert load_model("w.pth").card.classes == ("background", *names)[-2:]


def test_an_exported_file(exported, expected):
    session = onnxruntime.InferenceSession(exported.path, providers=["CPUExecutionProvider"])
    assert (session.run(["mask"], {"image": IMAGE[None]})[0] == expected).mean() > 0.98
    with Segmenter(exported, device="cpu") as segmenter:
        assert segmenter.classes == ("background", "road")
        assert (segmenter.predict(IMAGE).mask == expected).mean() > 0.98


def test_a_stored_file_with_one_class(exported, expected, untimed):
    old = one_output.as_released_in_0_2(exported.path, "old.onnx")
    with Segmenter(old, device="cpu") as segmenter:
        assert (segmenter.classes, segmenter.card.palette[1]) == (("background", "road"), (1, 2, 3))
        assert (segmenter.predict(IMAGE).mask == expected).mean() > 0.98
    save(IMAGE, "d/images/a.png"), save(expected * np.uint8(255), "d/masks/a.png")
    report = bench(old, "d", device="cpu", max_miou_drop=10)
    assert (report.failures, [*report.iou]) == ([], ["background", "road"])
    assert report.baseline.miou > 99.9


def test_an_older_baseline_of_empty_masks_is_refused(weights, untimed):
    bench(weights, size=(64, 64), device="cpu", save_baseline="new.zip")
    empty = save(np.zeros((64, 64), np.uint8), "empty.png")
    with ZipFile("new.zip") as new, ZipFile("old.zip", "w") as old:
        old.writestr("baseline.json", new.read("baseline.json"))
        for name in filter(lambda name: name.endswith(".png"), new.namelist()):
            old.write(empty, name)
    with pytest.raises(PidnetError, match="only empty masks"):
        bench(weights, size=(64, 64), device="cpu", baseline="old.zip")


def test_a_plan_with_one_class_is_built_again(weights, capsys):
    plan = build_engine(export_onnx(weights, "m.onnx", size=(64, 64)))
    assert plan.card.classes == ("background", "foreground")
    card = Path("m.plan.json")
    card.write_text(card.read_text().replace('"background",', "").replace("[0,0,0],", ""))
    assert "pidnet-build-engine m.onnx" in refused(capsys, "bench", "--engine", "m.plan")


@pytest.mark.parametrize("value", [1, 255])
def test_training_with_one_class_name(value):
    for n in range(3):
        image = street_scene((64, 64), n)
        (
            save(image, f"d/images/{n}.png"),
            save((image[..., 2] > 200) * np.uint8(value), f"d/masks/{n}.png"),
        )
    Path("classes.txt").write_text("sky\n")
    train("d", "run", classes="classes.txt", epochs=1, batch_size=2)
    assert load_model("run/best.safetensors").card.classes == ("background", "sky")
