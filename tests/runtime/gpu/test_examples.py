import pytest

from tests.support import example_mask

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "needs"), [("bare_tensorrt.py", "cuda"), ("with_pycuda.py", "pycuda")]
)
def test_an_example_writes_the_right_mask(name, needs, packaged_onnx, build_engine):
    pytest.importorskip(needs)
    found, expected = example_mask(name, build_engine(packaged_onnx, "s.plan", output="mask"))
    assert (found == expected).mean() > 0.999


def test_the_bare_example_says_how_to_build_its_plan(small_onnx, build_engine):
    with pytest.raises(SystemExit, match="--output mask"):
        example_mask("bare_tensorrt.py", build_engine(small_onnx, "s.plan"))
