import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pidnet_deploy import PidnetError
from pidnet_deploy.core import parallel
from pidnet_deploy.imaging.images import to_pixels
from tests.data.helpers import box, coco, photo, read
from tests.support import command, refused, save

NAMES = "<b>a</b>", "30", "x, 1", '#"q"'


@pytest.fixture
def export():
    photo("d/train/x/0.png"), photo("d/train/y/0.png", seed=1), photo("d/valid/copy.png")
    objects = [(0, 0, [box(0, 0, 4, 8)]), (1, 1, [box(0, 0, 2, 2)])]
    coco("d/train/_annotations.coco.json", objects, NAMES, ["x/0.png", "y/0.png"])
    coco("d/valid/_annotations.coco.json", objects[:1], NAMES, ["copy.png"])


def test_the_summary_the_json_and_the_page(export, capsys, tmp_path):
    assert command("data", tmp_path / "d", "--json", "d.json", "--report") == 0
    text, found = capsys.readouterr().out, json.loads(Path("d.json").read_text())
    assert (found["format"], found["classes"]) == ("coco", ["background", *NAMES])
    train = found["splits"]["train"]
    assert (train["images"], train["sizes"]) == (2, {"8x8": 2})
    assert train["classes"][NAMES[0]] == {"pixels": 32, "share": 0.25, "images": 1}
    assert found["splits"]["valid"]["missing_classes"] == [*NAMES[1:]]
    assert found["duplicates"] == [["train/x/0.png", "valid/copy.png"]]
    assert all(part in text for part in ("COCO", "25.00%", "valid has no pixel of 30", "copy.png"))
    page = Path("data_report.html").read_text()
    assert (page.count("<img"), NAMES[0] in page, "&lt;b&gt;a" in page) == (6, False, True)
    assert str(tmp_path) not in page + Path("d.json").read_text()
    assert command("data", "d", "--json", "d.json", "--report") == 0


def test_the_plain_layout_holds_the_same_labels(export):
    assert command("data", "d", "-o", "out") == 0
    assert sorted(file.name for file in Path("out/masks/train").iterdir()) == ["x_0.png", "y_0.png"]
    for split in ("train", "valid"):
        np.testing.assert_equal(read("out", split), read("d", split))


def test_a_turned_photo_is_written_upright():
    source = photo("d/images/a.jpg", (4, 8), orientation=8)
    save(np.eye(4, 8, dtype=np.uint8), "d/masks/a.png")
    assert command("data", "d", "-o", "out") == 0
    with Image.open("out/images/train/a.png") as image:
        assert not image.getexif()
        np.testing.assert_array_equal(image, to_pixels(source))
    np.testing.assert_array_equal(Image.open("out/masks/train/a.png"), np.rot90(np.eye(4, 8)))


def test_nothing_of_the_users_is_overwritten(export, capsys):
    before = Path("d/train/_annotations.coco.json").read_bytes()
    assert "did not write" in refused(
        capsys, "data", "d", "--json", "d/train/_annotations.coco.json"
    )
    assert "not empty" in refused(capsys, "data", "d", "-o", "d/train")
    assert Path("d/train/_annotations.coco.json").read_bytes() == before
    Path("d/valid/copy.png").write_text("damaged")
    assert "copy.png" in refused(capsys, "data", "d", "-o", "out")


@pytest.mark.parametrize("count", [9, parallel._MANY])
def test_parallel_results_keep_their_order_and_their_errors(count):
    def double(number):
        if number < 0:
            raise PidnetError("negative")
        return 2 * number

    assert [*parallel.parallel_map(double, range(count), 2)] == [*range(0, 2 * count, 2)]
    with pytest.raises(PidnetError, match="negative"):
        [*parallel.parallel_map(double, [*range(count), -1], 2)]
