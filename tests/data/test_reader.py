import hashlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from pidnet_deploy import PidnetError
from pidnet_deploy.artifacts.classes import (
    default_classes,
)
from pidnet_deploy.data import reader
from pidnet_deploy.data.dataset import Layout, Listing, Sample, Split, evenly_spaced
from pidnet_deploy.data.labels import VOID, LabelReader
from pidnet_deploy.data.raster import Raster
from pidnet_deploy.data.reader import open_dataset, training_splits
from pidnet_deploy.data.stats import scan_split
from tests.support import save

IMAGE = np.zeros((2, 2, 3), np.uint8)


IDS = np.array([[0, 1], [2, 255]], np.uint8)


def test_the_default_split():
    save(IMAGE, "d/train/a.png")
    assert (open_dataset("d").split, open_dataset("d").labelled) == ("train", False)
    save(IMAGE, "d/test/a.png")
    with pytest.raises(PidnetError, match="choose with --split from train, test"):
        open_dataset("d")
    save(IMAGE, "d/valid/a.png")
    assert open_dataset("d").split == "valid"
    with pytest.raises(PidnetError, match="leave --split out"):
        open_dataset("d/train", "val")


@pytest.mark.parametrize(
    ("image", "mask", "lists", "split"),
    [
        ("leftImg8bit/val/u/a_leftImg8bit.png", "gtFine/val/u/a_gtFine_labelIds.png", {}, "val"),
        ("Val/a.jpg", "ValAnnot/A.png", {}, "val"),
        ("val/images/a.jpg", "val/labels/a.png", {}, "val"),
        ("img_dir/test/a.jpg", "ann_dir/test/a.png", {}, "test"),
        ("val/a.jpg", "val/a_gt.png", {}, "val"),
        ("images/a.jpg", "annotations/a.png", {}, None),
        ("a.jpg", "a_mask.png", {}, None),
        ("x/a.jpg", "y/b.png", {"val.lst": "x/a.jpg y/b.png"}, "val"),
        (
            "JPEGImages/a.jpg",
            "SegmentationClass/a.png",
            {"ImageSets/Segmentation/val.txt": "a"},
            "val",
        ),
    ],
)
def test_each_format_pairs_an_image_with_its_mask(image, mask, lists, split):
    image, mask = save(IMAGE, f"d/{image}"), save(IDS, f"d/{mask}")
    for name, text in lists.items():
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_text(text)
    dataset = open_dataset("d")
    [sample] = dataset.samples
    assert (dataset.split, sample.image, sample.annotation.path) == (split, image, mask)
    hashes = " ".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in (image, mask))
    assert dataset.sha256() == hashlib.sha256(hashes.encode()).hexdigest()


def test_a_list_wins_over_folders_for_the_same_split():
    for name in ("train/a", "val/b", "val/c"):
        save(IMAGE, f"d/{name}.png")
    Path("d/val.lst").write_text("val/c.png")
    assert [*reader.find_layout(Path("d")).splits] == ["train", "val"]
    assert open_dataset("d").samples == (Sample(Path("d/val/c.png"), None),)


def test_a_new_format_needs_no_mask_files(monkeypatch):
    ids = type("Ids", (), {"path": Path("d/all.json"), "decode": lambda *_: Raster(IDS)})()
    samples = [Sample(save(IMAGE + n, f"d/{n}.png"), ids) for n in range(3)]
    splits = {"all": Split(Path("d"), lambda _: Listing(samples))}
    module = SimpleNamespace(detect=lambda root: [Layout("new", "a new format", root, splits)])
    monkeypatch.setattr(reader, "_FORMATS", (*reader._FORMATS, module))
    train, validation = training_splits(Path("d"))
    labels = LabelReader(train, default_classes(3))
    assert labels.read_pair(validation.samples[0])[1].tolist() == [[0, 1], [2, VOID]]
    stats = scan_split(train.samples, labels, threads=2, progress=False)
    assert (stats.pixels.tolist(), stats.sizes, len(stats.hashes)) == ([2, 2, 2], {(2, 2): 2}, 2)
    assert labels.read(train.samples[0]).tolist() == [[0, 1], [2, VOID]]  # as the scan kept them


def test_evenly_spaced_items():
    assert (evenly_spaced(range(10), 2), evenly_spaced(range(3), 8)) == ([2, 7], [0, 1, 2])
