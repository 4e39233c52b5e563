"""Data sets as annotation tools and people save them, against their right masks."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pidnet_deploy.evaluation.mistakes import near_outline
from tests.support import command

CASES = """cvat-coco cvat-masks roboflow-masks roboflow-coco labelme yolo-polygons ultralytics-masks
voc-without-lists mmseg-without-splits mask-suffix jpeg-binary-masks one-class-name grey-levels
id-column zero-is-void palette-in-another-order black-not-listed both-turned-by-exif
camvid-file-names twelve-classes""".split()
DRAWN = "cvat-coco", "roboflow-coco", "labelme", "yolo-polygons", "jpeg-binary-masks"


def names(folder):
    return [line.split(",")[0] for line in (folder / "classes.txt").read_text().splitlines()]


def masks(folder):
    return {file.stem: np.asarray(Image.open(file)) for file in folder.rglob("*.png")}


@pytest.mark.parametrize("case", CASES)
def test_each_export_gives_its_right_masks(case, shared):
    root, out = shared / "datasets", Path("plain")
    given = dict(line.split("\t") for line in (root / "cases.tsv").read_text().splitlines())[case]
    options = [root / case / x if x.startswith("classes.") else x for x in shlex.split(given)]
    assert command("data", root / case, *options, "-o", out) == 0
    found, expected = masks(out / "masks"), masks(right := root / "expected" / case)
    assert found.keys() == expected.keys()
    if (right / "classes.txt").exists():
        assert names(out) == names(right)
    for stem, mask in expected.items():
        free = near_outline(np.pad(mask, 1, "edge"), 1)[1:-1, 1:-1] & (case in DRAWN)
        slivers = 8 * (case in DRAWN)  # tips that are thinner than a pixel
        assert (found[stem] != mask)[~free].sum() <= slivers
        assert (found[stem] == mask).mean() > 0.98

    assert command("data", out, "-o", "again") == 0
    assert names(Path("again")) == names(out)
    np.testing.assert_equal(masks(Path("again/masks")), found)


@pytest.mark.parametrize(
    ("name", "stem", "expected"),
    [
        ("common_semantic_segmentation", "0001", "Bicyclist Bicyclist Road Road Road"),
        ("image_mask_with_labelmap", "001", "background background cat dog dog"),
    ],
)
def test_datumaros_mask_exports(name, stem, expected, shared):
    assert command("data", shared / "datasets" / "datumaro" / name, "-o", "out") == 0
    found = [names(Path("out"))[n] for n in masks(Path("out/masks"))[stem][0]]
    assert {*found} == {*expected.split()}


@pytest.mark.parametrize("name", ["coco_instances", "coco_roboflow"])
def test_datumaros_coco_exports(name, shared):
    assert command("data", shared / "datasets" / "datumaro" / name, "-o", "out") == 0
    assert names(Path("out")) == ["background", "a", "b", "c"]
    found = masks(Path("out/masks"))
    assert np.argwhere(found["a"] == 255).tolist() == [[2, 2], [2, 3], [2, 4]]  # only a box
    assert found["b"][:3, :3].tolist() == [[1, 2, 0], [1, 2, 0], [2, 2, 0]]
