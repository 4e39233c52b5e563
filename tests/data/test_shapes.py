"""The formats that store shapes: COCO, labelme and YOLO."""

import base64
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

from pidnet_deploy import PidnetError
from pidnet_deploy.artifacts.classes import numbered
from pidnet_deploy.data import shapes
from pidnet_deploy.data.labels import VOID
from pidnet_deploy.data.options import DataOptions
from pidnet_deploy.data.reader import open_calibration, open_dataset
from pidnet_deploy.data.summary import survey
from pidnet_deploy.imaging.images import encode_image
from tests.data.helpers import box, coco, photo, read, write
from tests.support import save

NESTED = np.zeros((8, 8), int)
NESTED[1:7, 1:7], NESTED[3:5, 2:4] = 1, 2


@given(st.integers(0, 2**32 - 1).map(np.random.default_rng))
def test_drawing_in_a_box_gives_cocos_own_pixels(rng):
    polygons = [rng.uniform(1, 29, 2 * rng.integers(3, 9)).tolist() for _ in range(2)]
    expected = coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, 30, 41)))
    drawn = shapes.paint([shapes.polygon_patch("a", polygons, (30, 41))], (30, 41), "rest")
    assert np.count_nonzero(drawn.values != expected) <= 1  # a tie may round the other way


def test_a_small_coco_object_shows_on_a_large_one_and_an_empty_image_is_background():
    photo("d/images/0.png"), photo("d/images/1.png")
    objects = [(0, 1, [box(2, 3, 4, 5)]), (0, 0, [box(1, 1, 7, 4), box(1, 3, 7, 7)])]
    coco("d/annotations/instances_default.json", objects, files=["0.png", "1.png"])
    for root in ("d", "d/annotations/instances_default.json"):
        names, (first, second) = read(root)
        assert (names, first.tolist(), second.any()) == (
            ["background", "a", "b"],
            NESTED.tolist(),
            0,
        )


@pytest.mark.parametrize("compressed", [False, True])
def test_rle_keeps_its_holes(compressed):
    ring = np.asfortranarray(NESTED == 1, np.uint8)
    edges = np.flatnonzero(np.diff(ring.ravel("F"), prepend=0, append=2))
    counts = (
        coco_mask.encode(ring)["counts"].decode()
        if compressed
        else np.diff(edges, prepend=0).tolist()
    )
    photo("d/0.png")
    coco("d/result.json", [(0, 0, {"size": [8, 8], "counts": counts})])
    assert read()[1][0].tolist() == ring.tolist()


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"size": [8, 8], "counts": [3, 3]}, "number of pixels"),
        ({"size": [8, 8], "counts": "0oo1"}, "RLE mask"),
        ({"size": [9, 8], "counts": [72]}, "has the size"),
        ([[0, 0, 1e9, 0, 5, 5]], "far outside"),
        ([[0, 0, 1, 0, 5, 5, 2]], "odd number"),
        ([[0.1, 0.1, 0.9, 0.1, 0.5, 0.9]], "from 0 to 1"),
    ],
)
def test_a_bad_coco_shape_is_named(shape, cause):
    photo("d/0.png")
    coco("d/a.json", [(0, 0, shape)])
    with pytest.raises(PidnetError, match=rf"a\.json, for 0\.png: .*{cause}"):
        read()


def test_splits_that_number_their_categories_differently_are_matched_by_name():
    for seed, (split, names) in enumerate({"train": "ab", "valid": "cba"}.items()):
        photo(f"d/{split}/0.png", seed=seed)
        objects = [(0, names.index("a"), [box(0, 0, 2, 1)]), (0, 1, [box(0, 4, 3, 5)])]
        coco(f"d/{split}/_annotations.coco.json", objects, names)
    summary = survey("d", DataOptions()).summary()
    assert summary.classes == ["background", "a", "b", "c"]
    for split in summary.splits.values():
        assert [each.pixels for each in split.classes.values()] == [59, 2, 3, 0]


def test_shapes_are_read_in_a_models_ids():
    photo("d/0.png")
    coco("d/a.json", [(0, 0, [box(1, 1, 7, 7)]), (0, 1, [box(2, 3, 4, 5)])])
    colour = 1, 2, 3
    for model, ids in (
        (dict.fromkeys(["B", "background", "A"], colour), [1, 2, 0]),
        (dict.fromkeys(["x", "a", "b"], colour), [VOID, 1, 2]),
        (numbered(3), [0, 1, 2]),
    ):
        assert read(model=model)[1][0].tolist() == np.array(ids)[NESTED].tolist()
    assert read(void="b")[1][0].tolist() == np.array([0, 1, VOID])[NESTED].tolist()
    assert read(classes=["b", "a"])[0] == ["background", "b", "a"]
    with pytest.raises(PidnetError, match="'b', which `classes` does not list"):
        read(classes=["a"])
    assert read(classes=["a"], void="b")[0] == ["background", "a"]
    with pytest.raises(PidnetError, match="no class named b"):
        read(model=dict.fromkeys(["background", "a"], colour))


def test_coco_for_a_turned_photo():
    photo("d/0.jpg", (4, 8), orientation=6)
    for size, corner in (((8, 4), [0, 0]), ((4, 8), [0, 3])):
        coco("d/a.json", [(0, 0, [box(0, 0, 1, 1)])], files=["0.jpg"], size=size)
        assert np.argwhere(read()[1][0]).tolist() == [corner]
    coco("d/a.json", [], files=["0.jpg"], size=(16, 8))
    with pytest.raises(PidnetError, match=r"is 16x8, and its image is 8x4"):
        read()


def test_labelme_draws_in_order_and_leaves_out_images_with_no_file():
    patch = base64.b64encode(encode_image(Image.new("L", (2, 1), 1), "PNG")).decode()
    drawn = [
        ("road", "rectangle", [[6, 6], [1, 1]]),
        ("_background_", "polygon", [[2, 3], [3, 3], [3, 4], [2, 4]]),
        ("__ignore__", "rectangle", [[7, 7], [7, 7]]),
        ("Car", "mask", [[5, 0], [6, 0]]),
    ]
    listed = [{"label": a, "shape_type": b, "points": c, "mask": patch} for a, b, c in drawn]
    write("d/json/0.json", {"shapes": listed, "imagePath": "..\\images\\0.png", "imageData": None})
    photo("d/images/0.png"), photo("d/images/1.png")
    expected = 2 * (NESTED == 1)
    expected[7, 7], expected[0, 5:7] = VOID, 1
    names, [found] = read()
    assert (names, found.tolist()) == (["background", "Car", "road"], expected.tolist())
    assert "1.png" in open_dataset("d").notes[0]


def yolo(line, yaml="train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"):
    for seed, split in enumerate(("train", "valid")):
        photo(f"d/{split}/images/0.png", seed=seed), photo(f"d/{split}/images/1.png", seed=seed + 2)
        write(f"d/{split}/labels/0.txt", line)
    write("d/data.yaml", f"{yaml}path: /gone\nnames: [a, b]\ndownload: raise SystemExit\n")


def test_yolo_polygons_as_roboflow_exports_them():
    small, large = (" ".join(str(n / 8) for n in b) for b in (box(2, 3, 4, 5), box(1, 1, 7, 7)))
    yolo(f"1 {small}\r\n\r\n0 {large}")
    for root in ("d", "d/data.yaml"):
        names, (first, second) = read(root)
        assert (names, first.tolist(), second.any()) == (
            ["background", "a", "b"],
            NESTED.tolist(),
            0,
        )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 .5 .5 .2 .2", "is a box"),
        ("2 0 0 1 0 1 1", "class 2"),
        ("0 0 0 7 0 7 7", "from 0 to 1"),
        ("0 0 0 1 0 nan 1", "from 0 to 1"),
        ("a 0 0 1 0 1 1", "is not a class"),
    ],
)
def test_a_bad_yolo_line_is_named(line, cause):
    yolo(line)
    with pytest.raises(PidnetError, match=rf"line 1 of .*0\.txt .*{cause}"):
        read()


def test_yolo_labels_that_fit_no_image_or_are_poses_are_refused():
    yolo("0 0 0 1 0 1 1")
    Path("d/valid/labels/1.png.txt").write_text("0 0 0 1 0 1 1")
    with pytest.raises(PidnetError, match=r"1\.png\.txt has no image, and .*1\.png has no label"):
        read()
    yolo("0 0 0 1 0 1 1", "val: valid/images\nkpt_shape: [1, 2]\n")
    with pytest.raises(PidnetError, match="keypoints"):
        read()


def test_yolo_with_only_a_class_file():
    (
        photo("d/images/0.png"),
        write("d/labels/0.txt", "0 0 0 1 0 1 1 0 1"),
        write("d/classes.txt", "a"),
    )
    names, [found] = read()
    assert (names, found.all()) == (["background", "a"], True)


def test_two_formats_are_an_error_that_names_both():
    photo("d/images/0.png"), save(np.ones((8, 8), np.uint8), "d/masks/0.png")
    coco("d/annotations/a.json", [])
    with pytest.raises(
        PidnetError, match=r"COCO \(.*a\.json\) and images and masks.*--data-format"
    ):
        read()
    assert not read(data_format="coco")[1][0].any()
    assert read(data_format="masks")[1][0].all()
    assert open_calibration("d", "int8", None).samples == ((Path("d/images/0.png"), None, None),)
