import json

import numpy as np
from PIL import Image

from pidnet_deploy import Segmenter
from tests.prediction.helpers import SCENE, listing, predict
from tests.support import record, refused, save


def lines(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_json_has_one_line_for_each_frame_and_nothing_else(small_onnx, capsys):
    inputs = save(SCENE, 'a "b"\n.png'), record("clip.mp4", 3)
    assert predict(small_onnx, *inputs, "--json") == 0
    found = lines(capsys)
    assert [(each["source"], each["frame"], each["seconds"]) for each in found] == [
        ('a "b"\n.png', None, None),
        *(("clip.mp4", n, n / 25) for n in range(3)),
    ]
    for each in found:
        counts = np.bincount(np.asarray(Image.open(each["mask"])).ravel(), minlength=19)
        assert [*each["areas"].values()] == counts.tolist()
        assert "polygons" not in each


def test_json_can_hold_a_regions_polygons_and_confidence(small_onnx, capsys):
    options = "--no-masks", "--polygons", "--confidence", "--roi", 3, 5, 40, 30
    assert predict(small_onnx, save(SCENE, "a.png"), *options) == 0
    [line] = lines(capsys)
    assert (line["roi"], line["height"], line["mask"], listing()) == ([3, 5, 40, 30], 30, None, [])
    with Segmenter(small_onnx) as segmenter:
        result = segmenter.predict(SCENE[5:35, 3:43])
    assert (
        line["polygons"].keys()
        == line["confidence"].keys()
        == {k for k, n in result.areas().items() if n}
    )
    for name, mean in line["confidence"].items():
        assert (
            abs(mean - result.confidence[result.mask == result.classes.index(name)].mean()) < 1e-4
        )
        assert line["polygons"][name] == [[r.tolist() for r in p] for p in result.polygons()[name]]


def test_other_options_keep_the_earlier_results(small_onnx, capsys):
    save(SCENE, "a.png")
    for options in ([], ["--tile"], ["--roi", 0, 0, 9, 9], ["--legend"], ["--tile"]):
        assert predict(small_onnx, "a.png", *options) == 0
    assert sum(name.endswith(".png") for name in listing()) == 4
    line = "predict", "--engine", small_onnx, "a.png"
    assert "outside the image" in refused(capsys, *line, "--roi", 0, 0, 65, 9)
    assert "0 to 10" in refused(capsys, *line, "--smooth-strength", 11)
