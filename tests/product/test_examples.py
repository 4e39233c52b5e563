import numpy as np
import pytest

from tests.support import example_mask


@pytest.mark.parametrize("name", ["segmenter.py", "bare_onnxruntime.py"])
def test_an_example_writes_the_right_mask(name, packaged_onnx):
    found, expected = example_mask(name, packaged_onnx)
    assert (found == expected).mean() > 0.999
    assert len(np.unique(expected)) > 3
