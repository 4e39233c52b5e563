from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from pidnet_deploy.data.dataset import Dataset, Layout, Sample
from pidnet_deploy.data.options import DataOptions
from pidnet_deploy.deployment.splits import divide_data
from pidnet_deploy.imaging.scene import street_scene
from tests.support import save


def test_a_copy_of_a_final_image_is_not_used_for_anything_else():
    for n, name in enumerate(["train/a", "train/b", "val/c", "val/d"]):
        save(street_scene((20, 30), n % 3), f"d/{name}.png")
    splits = divide_data("d", None, None, DataOptions())
    assert {s.image.name for s in splits.calibration.samples + splits.selection.samples} == {
        "b.png"
    }
    assert (
        "uses them too"
        in divide_data("d", None, Path("d/val").resolve(), DataOptions()).describe()["Calibration"]
    )


@given(st.integers(1, 700))
def test_one_split_is_divided_where_it_can_be(count):
    samples = tuple(Sample(Path(f"{n}.png"), None) for n in range(count))
    layout = Layout("masks", "images", Path("absent"), {})
    splits = divide_data(
        Dataset(Path("absent"), None, samples, layout, DataOptions(), None, ()),
        None,
        None,
        DataOptions(),
    )
    used = {*splits.calibration.samples, *splits.selection.samples}
    assert used.isdisjoint(splits.final.samples) == (count >= 4)
    assert ("uses them too" in splits.describe()["Choice"]) == (count < 4)
    assert 2 * len(splits.final.samples) >= count
