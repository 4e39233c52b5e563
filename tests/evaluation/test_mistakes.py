from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pidnet_deploy.evaluation.comparison import Prediction
from pidnet_deploy.evaluation.confusion import Confusion
from pidnet_deploy.evaluation.mistakes import BoundaryCounts, near_outline


@given(st.integers(0, 2**32 - 1).map(np.random.default_rng), st.integers(1, 6))
def test_the_band_is_what_erosion_takes_from_each_class(rng, width):
    import cv2

    ids = rng.integers(0, 3, rng.integers(1, 5, 2), np.uint8).repeat(9, 0).repeat(14, 1)
    padded = (np.pad(ids == n, 1).astype(np.uint8) for n in range(3))
    cores = sum(cv2.erode(x, np.ones((3, 3), np.uint8), iterations=width) for x in padded)
    np.testing.assert_array_equal(near_outline(ids, width), cores[1:-1, 1:-1] == 0)


def test_a_shifted_square():
    labels, mask = np.zeros((30, 30), np.int16), np.zeros((30, 30), np.uint8)
    labels[10:20, 10:20], mask[10:20, 12:20], labels[0] = 1, 1, -1
    (confusion := Confusion(3)).add(labels, mask)
    (counts := BoundaryCounts(3)).add(SimpleNamespace(labels=labels), Prediction(mask), None)
    found = counts.mistakes(confusion, "abc")
    square, absent = found.classes["b"], found.classes["c"]
    assert (square.precision, square.recall, square.boundary_iou) == (100, 80, 100 * 24 / 44)
    assert (absent.precision, absent.recall, absent.boundary_iou) == (None, None, None)
    assert found.confusion == [[770, 0, 0], [20, 80, 0], [0, 0, 0]]
