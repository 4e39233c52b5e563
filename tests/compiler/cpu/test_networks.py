"""Whole networks on our CPU kernels, against ONNX Runtime on the same graph."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pidnet_deploy import PidnetError, Segmenter, export_onnx, save_model
from pidnet_deploy.artifacts.onnx_file import LOGITS
from pidnet_deploy.codegen.target import Target, host
from pidnet_deploy.conversion.builder import Builder
from pidnet_deploy.conversion.graph import rename
from pidnet_deploy.evaluation.onnx_check import open_session
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.runtime.backends import native
from tests.networks import export_int8, random_model
from tests.support import AVX2, needs_native, torch_logits, torch_mask

pytestmark = needs_native


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4 * max(1, np.abs(expected).max()))


@pytest.fixture(scope="module")
def runners(dynamic_onnx):
    engines = [Segmenter(dynamic_onnx, backend="native", threads=count) for count in (1, 2, 5)]
    return open_session(dynamic_onnx.read_bytes()), engines


@settings(max_examples=40)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 2**32 - 1))
def test_any_size_on_any_number_of_threads(runners, height, width, seed):
    stock, engines = runners
    images = np.random.default_rng(seed).integers(0, 256, (2, height, width, 3), np.uint8)
    for image in images:  # the second finds the first one's values in every buffer
        found = [segmenter.logits(image) for segmenter in engines]
        assert_close(found[0], stock(image[None])[LOGITS][0])
        assert all(np.array_equal(found[0], other) for other in found[1:])


@pytest.mark.parametrize(("variant", "target"), [("l", host()), ("s", AVX2)])
def test_other_variants_and_narrower_vectors(variant, target, monkeypatch):
    monkeypatch.setattr(native, "host", lambda: target)
    file = export_onnx("random", variant=variant, size=(150, 203), output="logits").path
    image = street_scene((150, 203))
    with Segmenter(file, backend="native") as segmenter:
        assert_close(
            segmenter.logits(image), open_session(file.read_bytes())(image[None])[LOGITS][0]
        )


@pytest.mark.parametrize("seed", [0, 1])
def test_random_widths_and_depths_from_a_checkpoint_to_a_mask(seed):
    save_model(model := random_model(seed), "w.safetensors")
    image = street_scene((75, 130))
    expected = torch_logits(model, [image])[0]
    with Segmenter("w.safetensors", device="cpu") as segmenter:
        assert segmenter.backend == "native"
        assert_close(segmenter.logits(image), expected)
        assert (segmenter.predict(image).mask == torch_mask(expected, (75, 130))).mean() > 0.999


@pytest.mark.parametrize("seed", [2, 3])
def test_random_widths_and_depths_in_int8(seed):
    """Our error against PyTorch is no larger than ONNX Runtime's on the same file."""
    file = export_int8(model := random_model(seed), size=(75, 130))
    image = street_scene((75, 130), 1)
    expected = torch_logits(model, [image])[0]
    ours, theirs = (Segmenter(file, backend=name) for name in ("native", "onnxruntime"))
    errors = [np.linalg.norm(each.logits(image) - expected) for each in (ours, theirs)]
    assert errors[0] < 1.1 * errors[1] < 0.2 * np.linalg.norm(expected)
    assert (ours.predict(image).mask == theirs.predict(image).mask).mean() > 0.9


def test_it_is_the_default_and_fuses_all_between_the_convs(small_onnx):
    with Segmenter(small_onnx, device="cpu") as segmenter:
        assert segmenter.backend == "native"
        kinds = [type(kernel).__name__ for kernel in segmenter._pipeline.model.compiled.kernels]
    assert kinds.count("Stem") == 1
    assert kinds.count("Pointwise") <= 11  # two for Pag, one for Light-Bag, and the pyramid's


def test_what_it_cannot_run_goes_to_a_backend_that_can(small_onnx, monkeypatch, caplog):
    model = onnx.load(small_onnx)
    last = next(n for n, node in enumerate(model.graph.node) if LOGITS in node.output)
    rest = list(model.graph.node)[last + 1 :]
    del model.graph.node[last + 1 :]
    rename(model.graph, LOGITS, "raw")
    Builder(model.graph).op("Tanh", LOGITS, "raw")
    model.graph.node.extend(rest)
    onnx.save(model, "edited.onnx")
    with pytest.raises(PidnetError, match="operator Tanh is not supported; choose another backend"):
        Segmenter("edited.onnx", backend="native")
    assert Segmenter("edited.onnx", device="cpu").backend == "openvino"
    assert "native: cannot compile the node 'logits'" in caplog.text

    monkeypatch.setattr(native, "host", lambda: Target("cortex-a78", "+neon"))
    assert Segmenter(small_onnx, device="cpu").backend == "openvino"
