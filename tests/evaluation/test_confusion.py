import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pidnet_deploy.data.labels import VOID
from pidnet_deploy.evaluation.confusion import Confusion


@given(st.lists(st.tuples(st.integers(VOID, 3), st.integers(0, 3)), min_size=1, max_size=30))
def test_miou_leaves_out_void_pixels_and_absent_classes(pixels):
    truth, guess = np.array(pixels).T
    confusion = Confusion(6)
    confusion.add(truth.astype(np.int16), guess.astype(np.uint8))
    kept = [(t, g) for t, g in pixels if t != VOID]
    scores = [
        100 * kept.count((c, c)) / sum(c in pair for pair in kept) for c in {c for c, _ in kept}
    ]
    assert confusion.miou() == (pytest.approx(np.mean(scores)) if kept else None)
