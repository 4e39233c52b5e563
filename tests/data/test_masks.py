"""Masks as people save them: each gives the right labels, or says what settles it."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from pidnet_deploy import PidnetError
from pidnet_deploy.artifacts.classes import CAMVID, numbered
from pidnet_deploy.data.labels import VOID
from pidnet_deploy.data.orientation import upright
from pidnet_deploy.data.reader import open_dataset
from tests.data.helpers import photo, read, write
from tests.support import save

IDS = np.array([[0, 1], [2, 1]], np.uint8).repeat(16, 0).repeat(16, 1)
COLOURS = np.array([[0, 0, 0], [200, 10, 10], [10, 200, 10]], np.uint8)
COLOUR_FILE = "background,0,0,0\na,200,10,10\nb,10,200,10"


def one(mask, classes=None, name="0.png"):
    photo(f"d/images/{Path(name).stem}.png", (32, 32), seed=len(name))
    save(mask, f"d/masks/{name}")
    if classes:
        write("d/classes.txt", classes)


def with_palette(ids, colours):
    image = Image.fromarray(ids.astype(np.uint8))
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


def gives(expected, names=None, **options):
    found, [labels, *_] = read(**options)
    assert labels.tolist() == np.asarray(expected).tolist()
    assert names in (None, found)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_upright_is_what_pillow_does(orientation):
    with Image.open(photo("a.png", (3, 5), orientation=orientation)) as image:
        stored, shown = (
            np.asarray(image)[..., 0],
            np.asarray(ImageOps.exif_transpose(image))[..., 0],
        )
    np.testing.assert_array_equal(upright(stored, orientation), shown)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_a_mask_is_turned_where_its_size_shows_that_it_must_be(suffix):
    photo(f"d/images/0.{suffix}", (16, 32), orientation=6)
    for mask in (IDS[:16], np.rot90(IDS[:16], -1)):
        save(mask, "d/masks/0.png")
        gives(np.rot90(IDS[:16], -1))


def test_a_photo_that_is_upside_down_needs_to_be_told():
    photo("d/images/0.jpg", (32, 32), orientation=3), save(IDS, "d/masks/0.png")
    with pytest.raises(PidnetError, match="--mask-orientation upright"):
        read()
    gives(IDS, mask_orientation="upright")
    gives(IDS[::-1, ::-1], mask_orientation="stored")


def test_a_palette_is_read_by_its_colours_where_they_are_stated():
    one(with_palette((IDS + 1) % 3, COLOURS[[2, 0, 1]]), COLOUR_FILE)
    gives(IDS, ["background", "a", "b"])
    one(with_palette(IDS, [[0, 0, 0], [128, 0, 0], [0, 128, 0]]))  # VOC's, which says nothing
    gives(IDS)
    Path("d/classes.txt").unlink()
    gives(IDS, model=numbered(3))
    one(with_palette((IDS + 1) % 3, COLOURS[[2, 0, 1]]), name="10.png")
    with pytest.raises(PidnetError, match="palette may be in another order"):
        read()


def test_black_that_no_class_has_is_the_background():
    one(COLOURS[IDS], "a,200,10,10\nb,10,200,10")
    gives(IDS, ["background", "a", "b"])
    gives(IDS.astype(int) - 1, ["a", "b"], void="0,0,0")
    one(COLOURS[IDS.clip(1)])
    gives(IDS.clip(1) - 1, ["a", "b"])


def test_jpeg_masks_snap_to_values_that_are_far_apart():
    one((IDS == 1).astype(np.uint8) * 255, name="0.jpg")
    gives((IDS == 1).astype(int))
    for mask in (IDS, IDS.clip(0, 1), np.array([0, 255, 128], np.uint8)[IDS]):
        one(mask, name="0.jpg")
        with pytest.raises(PidnetError, match=r"is a JPEG.*--classes"):
            read()
    write("d/classes.txt", "0,x\n128,y\n255,z")
    gives(np.array([0, 2, 1])[IDS])
    one(COLOURS[IDS], COLOUR_FILE, "0.jpg")
    assert (read()[1][0] == IDS).mean() > 0.97


def test_grey_levels_need_their_classes():
    one(np.array([0, 128, 255], np.uint8)[IDS])
    with pytest.raises(PidnetError, match=r"shades of grey.*--classes"):
        read()
    gives(np.array([0, VOID, 1])[IDS], void=128)
    for text in ("0,x\n128,y\n255,z", "x,0,0,0\ny,128,128,128\nz,255,255,255"):
        write("d/classes.txt", text)
        gives(IDS, ["x", "y", "z"])


def test_void_at_zero():
    one(IDS, "a\nb")
    with pytest.raises(PidnetError, match="--void 0 if the ids start at 1"):
        read()
    gives(IDS.astype(int) - 1, ["a", "b"], void=0)
    write("d/classes.txt", "background\na\nb")
    with pytest.raises(PidnetError, match="either 'background'"):
        read(void=0)
    gives(IDS.astype(int) - 1, ["a", "b"], void="background")
    with pytest.raises(PidnetError, match="--void nothing is no id"):
        read(void="nothing")
    Path("d/classes.txt").unlink()
    gives(IDS.astype(int) - 1, ["0", "1"], void=0)


@pytest.mark.parametrize("value", [1, 255])
@pytest.mark.parametrize("text", ["road", "0 road", "name\nroad"])
def test_one_name_is_a_binary_task(text, value):
    one((IDS == 1).astype(np.uint8) * value, text)
    gives((IDS == 1).astype(int), ["background", "road"])


def test_nothing_is_guessed_from_names_or_counts():
    ids = np.arange(1024, dtype=np.uint16).reshape(32, 32) % 12
    photo("d/train/a.png", (32, 32)), save(ids, "d/trainannot/a.png")
    gives(ids, [*numbered(12)])
    photo("e/val/0001TP_1.png", (32, 32)), save(IDS, "e/valannot/0001TP_1.png")
    gives(IDS, ["0", "1", "2"], root="e")
    save(ids, "e/valannot/0001TP_1.png")
    assert read("e")[0] == [*CAMVID]
    gives(ids, [*"abcdefghijkl"], root="e", classes=[*"abcdefghijkl"])


def test_the_datas_own_file_is_matched_with_the_model_by_name():
    one(IDS, "x\ny\nz")
    gives(np.array([2, 0, 1])[IDS], model=dict.fromkeys("yzx", (9, 9, 9)))
    gives(IDS, ["z", "y", "x"], classes=["z", "y", "x"])
    write("d/labelmap.txt", "x\nz\ny")
    with pytest.raises(PidnetError, match=r"classes\.txt and .*labelmap\.txt list different"):
        read()


def test_names_alone_keep_the_colours_of_the_datas_own_file():
    one(COLOURS[IDS], COLOUR_FILE)
    gives(np.array([0, 2, 1])[IDS], ["background", "b", "a"], classes=["b", "a"])
    gives(IDS, ["x", "y", "z"], classes=["x", "y", "z"])


def test_masks_may_have_any_one_ending():
    for n in (1, 10):
        photo(f"d/img/{n}.png", (32, 32)), save(IDS * 0 + n, f"d/gt/{n}_segmentation.png")
    assert [labels.max() for labels in read()[1]] == [1, 10]


@pytest.mark.parametrize(
    ("classes", "train", "val", "void", "expected"),
    [
        ("a\nb", IDS, IDS.clip(0, 1), 0, IDS.clip(0, 1).astype(int) - 1),
        ("a\nb", IDS.clip(0, 1), 255 * IDS.clip(0, 1), (), -IDS.clip(0, 1).astype(int)),
        ("a,200,10,10\nb,10,200,10", COLOURS[IDS], COLOURS[0 * IDS], (), 0 * IDS),
    ],
)
def test_a_split_is_read_as_the_whole_data_set_is(classes, train, val, void, expected):
    for split, mask in (("train", train), ("val", val)):
        photo(f"d/images/{split}/0.png", (32, 32)), save(mask, f"d/masks/{split}/0.png")
    write("d/classes.txt", classes)
    gives(expected, split="val", void=void)


def test_ids_in_a_dark_palette_or_in_the_transparency():
    one(with_palette((IDS + 1) % 3, [[2] * 3, [0] * 3, [1] * 3]))
    gives(IDS)
    one(np.dstack([0 * IDS] * 3 + [255 * IDS.clip(0, 1)]))
    gives(IDS.clip(0, 1))
    one(np.dstack([0 * IDS] * 3 + [IDS]))
    gives(IDS)


def test_an_id_of_zero_that_no_class_has_is_the_background():
    one(100 * IDS, "100,a\n200,b")
    gives(IDS, ["background", "a", "b"])
    gives(IDS.astype(int) - 1, ["a", "b"], void="background")


def test_splits_by_list_and_under_other_names():
    for name in "ab":
        photo(f"d/img_dir/{name}.png", (32, 32)), save(IDS, f"d/ann_dir/{name}.png")
    write("d/splits/train.txt", "a"), write("d/splits/val.txt", "b")
    assert [sample.image.stem for sample in open_dataset("d").samples] == ["b"]
    for split in ("train", "eval"):
        photo(f"e/images/{split}/a.png", (32, 32)), save(IDS, f"e/masks/{split}/a.png")
    gives(IDS, root="e", split="eval")
    for split in ("train", "night"):
        photo(f"f/{split}/images/a.png", (32, 32)), save(IDS, f"f/{split}/masks/a.png")
    gives(IDS, root="f", split="night")
    for file in Path("d/splits").iterdir():
        file.rename(f"d/{file.name}")
    Path("d/splits").rmdir()
    assert [sample.image.stem for sample in open_dataset("d").samples] == ["b"]


def test_a_colour_under_transparency_is_no_class():
    one(np.dstack([COLOURS[IDS.clip(1)], 255 * IDS.clip(0, 1)]), COLOUR_FILE)
    gives(IDS)
    one(np.dstack([COLOURS[IDS], 255 * (IDS != 2).astype(np.uint8)]))
    with pytest.raises(PidnetError, match="both black and transparent"):
        read()


def test_a_list_that_counts_from_one_is_refused_where_the_masks_may_not():
    one(IDS, "1. x\n2. y\n3. z")
    with pytest.raises(PidnetError, match="counts from 1"):
        read()
