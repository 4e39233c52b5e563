from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pidnet_deploy import PidnetError
from pidnet_deploy.artifacts.classes import (
    CAMVID,
    CAMVID_AUTHORS,
    CITYSCAPES,
    default_classes,
)
from pidnet_deploy.data.labels import VOID, LabelReader
from pidnet_deploy.data.reader import open_dataset
from tests.support import save

IMAGE = np.zeros((2, 2, 3), np.uint8)
IDS = np.array([[0, 1], [2, 255]], np.uint8)


def labels(root, classes, split=None):
    dataset = open_dataset(root, split)
    return LabelReader(dataset, classes).read(dataset.samples[0]).ravel().tolist()


def test_cityscapes_ids_become_train_ids():
    save(IMAGE, "d/leftImg8bit/val/ulm/ulm_0_0_leftImg8bit.png")
    save(np.array([[7, 33], [26, 4]], np.uint8), "d/gtFine/val/ulm/ulm_0_0_gtFine_labelIds.png")
    save(IMAGE, "d/gtFine/val/ulm/ulm_0_0_gtFine_color.png")
    assert labels("d", CITYSCAPES) == [0, 18, 13, VOID]
    with pytest.raises(PidnetError, match="11 classes and Cityscapes has 19"):
        labels("d", default_classes(11))


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(default_classes(11), [0, 3, 10]), (CAMVID, [0, 3, 10]), (CAMVID_AUTHORS, [9, 6, 0])],
)
def test_segnets_camvid_is_matched_by_name(classes, expected):
    save(IMAGE, "d/val/a.jpg")
    save(np.array([[0, 3], [10, 11]], np.uint8), "d/valannot/a.png")
    assert labels("d", classes) == labels("d/val", classes) == [*expected, VOID]


@pytest.mark.parametrize(
    "line", ["images/a b.png\tlabels/a_L.png\n", "\ufeff\r\nimages\\a b.png labels/a_L.png"]
)
@pytest.mark.parametrize(
    ("classes", "expected"), [(default_classes(11), [9, 6, 0]), (CAMVID, [0, 3, 10])]
)
def test_the_authors_camvid_lists_and_colours(line, classes, expected):
    save(IMAGE, "data/camvid/images/a b.png")
    colours = [[CAMVID["sky"], CAMVID["road"]], [CAMVID["bicyclist"], (1, 2, 3)]]
    save(np.array(colours, np.uint8), "data/camvid/labels/a_L.png")
    Path("data/list/camvid").mkdir(parents=True)
    Path("data/list/camvid/val.lst").write_text(line, encoding="utf-8")
    for root in ("data", "data/camvid", "data/list/camvid/val.lst"):
        assert labels(root, classes) == [*expected, VOID]


def test_a_model_of_other_classes_is_refused():
    save(IMAGE, "d/val/0016E5_1.jpg")
    save(IDS.clip(0, 11), "d/valannot/0016E5_1.png")
    with pytest.raises(PidnetError, match="CamVid, and the model has no class named tree"):
        labels("d", CITYSCAPES)


@pytest.mark.parametrize("form", ["grey", "palette", "rgb", "16-bit"])
def test_a_mask_reads_the_same_however_it_is_saved(form):
    mask = Image.fromarray(IDS.astype(np.uint16) if form == "16-bit" else IDS)
    if form == "palette":
        mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0] + [9] * 759)
    save(IMAGE, "d/images/val/Straße 1.JPG")
    save(mask.convert("RGB") if form == "rgb" else mask, "d/masks/val/Straße 1.PNG")
    Path("d/images/val/._Straße 1.JPG").write_text("stray")
    Path("d/images/val/Thumbs.db").write_text("stray")
    assert labels("d", default_classes(3)) == [0, 1, 2, VOID]


def test_255_is_the_foreground_only_where_every_mask_is_binary():
    save(IMAGE, "d/images/a.png")
    save(np.array([[0, 255], [255, 0]], np.uint8), "d/masks/a.png")
    assert labels("d", default_classes(2)) == [0, 1, 1, 0]
    save(IMAGE, "d/images/b.png")
    save(np.array([[0, 1], [255, 0]], np.uint8), "d/masks/b.png")
    assert labels("d", default_classes(2)) == [0, VOID, VOID, 0]


def test_a_users_own_colours_win_over_camvids_for_the_same_names():
    own = {name: (index, 9, 9) for index, name in enumerate(CAMVID)} | {"sky": CAMVID["sky"]}
    save(IMAGE, "d/images/a.png")
    save(np.array([[own["sky"], own["road"]], [own["car"], (0, 0, 0)]], np.uint8), "d/masks/a.png")
    assert labels("d", own) == [0, 3, 8, VOID]


def test_smoothly_resized_masks_are_refused():
    save(np.zeros((2, 256, 3), np.uint8), "d/val/a.png")
    smooth = np.concatenate([np.arange(255), np.full(257, 255)]).reshape(2, -1)
    save(smooth.astype(np.uint8), "d/valannot/a.png")
    with pytest.raises(PidnetError, match="shades of grey"):
        labels("d", None)


def test_a_bad_or_missing_mask_is_named():
    save(IMAGE, "d/images/val/a.png")
    save(IDS + 7, "d/masks/val/a.png")
    with pytest.raises(PidnetError, match=r"a\.png has the id 6"):
        labels("d", default_classes(3))
    save(IMAGE, "d/images/val/b.png")
    with pytest.raises(PidnetError, match=r"b\.png has no mask"):
        open_dataset("d")
