from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pidnet_deploy import Segmenter
from pidnet_deploy.artifacts.classes import CITYSCAPES
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.prediction.outputs import Outputs
from pidnet_deploy.prediction.sources import Source
from tests.prediction.helpers import SCENE, listing, predict
from tests.support import record, save


@pytest.fixture(scope="module")
def segmenter(small_onnx):
    with Segmenter(small_onnx) as opened:
        yield opened


def test_class_names_stay_text_in_the_legend(small_onnx):
    names = ["<script>&", *(f"c{n}" for n in range(18))]
    Path("classes.txt").write_text("\n".join(names))
    assert predict(small_onnx, save(SCENE, "a.png"), "--classes", "classes.txt") == 0
    texts = ElementTree.parse("predictions/legend.svg").findall("{*}text")
    assert [text.text for text in texts] == [f"{n}: {name}" for n, name in enumerate(names)]


def test_inputs_with_the_same_stem_keep_their_own_masks(small_onnx):
    names = ["x/a.jpg", "x/a.png", "y/a.jpg", "y/b.jpg"]
    for index, name in enumerate(names):
        save(SCENE[: index + 1], name)
    assert predict(small_onnx, "**/*.*g", "x/a.jpg") == 0
    outputs = ["x/a.jpg.png", "x/a.png.png", "y/a.png", "b.png"]
    assert listing() == sorted([*outputs, "legend.svg"])
    assert [len(np.asarray(Image.open(f"predictions/{name}"))) for name in outputs] == [1, 2, 3, 4]


@given(
    st.sets(
        st.tuples(
            st.sampled_from(["", "x/", "X/", "x/y/"]),
            st.sampled_from(["a", "A", "a.png", "a-2", "a.overlay"]),
            st.sampled_from([".png", ".jpg", ".mp4"]),
        ),
        min_size=1,
    )
)
def test_no_output_collides_with_another_or_with_an_input(segmenter, parts):
    names = sorted("".join(part) for part in parts)
    sources = [
        Source("video" if n.endswith("4") else "image", n, Path(Path(n).name)) for n in names
    ]
    files = [
        str(f) for t in Outputs(Path(), segmenter).targets(sources) for f in (t.mask, t.overlay)
    ]
    assert len({file.casefold() for file in files}) == len(files)
    assert not {*files} & {*names}


def test_writing_beside_the_inputs_loses_nothing_and_repeats(small_onnx):
    kept = [save(SCENE, f"in/{name}") for name in ("a.png", "b.jpg")]
    kept += [save(SCENE[..., 0], "labels/b.png"), Path("labels/legend.svg")]
    kept[-1].write_text("<svg/>")
    before = [file.read_bytes() for file in kept]
    for _ in range(2):
        assert predict(small_onnx, "in", "-o", "in", "--overlay") == 0
        assert predict(small_onnx, "in/b.jpg", "-o", "labels") == 0
        assert len(listing("in")) == 7
        assert listing("labels") == ["b.jpg.png", "b.png", "legend-2.svg", "legend.svg"]
    assert [file.read_bytes() for file in kept] == before


def test_a_later_run_replaces_only_the_results_of_the_same_input(small_onnx):
    for day in "xy":
        save(SCENE, f"{day}/a.jpg")
        record(f"{day}/b.mp4", 2)
        save(SCENE, f"{day}/{'n' * 250}.jpg")
    mine = [save(SCENE, name) for name in ("out/b.masks/000000.png", "out/a.overlay.jpg")]
    before = [file.read_bytes() for file in mine]
    for day in "xyxy":
        assert predict(small_onnx, day, "-o", "out", "--overlay") == 0
    assert [file.read_bytes() for file in mine] == before
    assert len(listing("out")) == 2 + 1 + 2 * (2 + 3 + 2)
    assert predict(small_onnx, "out", "-o", "again") == 0
    assert listing("again") == ["a.overlay.png", "b.masks/000000.png", "legend.svg"]


def test_other_contents_and_other_models_keep_their_own_masks(small_onnx, packaged_onnx):
    def run(model):
        assert predict(model, "a.png", "b.mp4", "-o", "out") == 0
        return {file: file.read_bytes() for file in Path("out").rglob("*") if file.is_file()}

    save(street_scene((48, 64)), "a.png"), record("b.mp4", 1)
    first = run(small_onnx)
    save(street_scene((48, 64), 1), "a.png"), record("b.mp4", 2)
    second, third = run(small_onnx), run(packaged_onnx)
    assert first.items() < second.items() < third.items()
    assert (len(first), len(second), len(third)) == (3, 6, 10)
    assert run(small_onnx) == run(packaged_onnx) == third
    for file in Path("out").rglob("*.png"):
        with Image.open(file) as mask:
            legend = ElementTree.parse(Path("out", mask.info["Software"].rpartition(" ")[2]))
            assert len(legend.findall("{*}text")) == (len(CITYSCAPES) if file in second else 11)
