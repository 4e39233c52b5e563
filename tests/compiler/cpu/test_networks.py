"""Our own CPU kernels, against ONNX Runtime on the same graph."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pidnet_deploy import PidnetError, Segmenter, export_onnx
from pidnet_deploy.artifacts.onnx_file import LOGITS
from pidnet_deploy.compiler.cpu.target import Target, host
from pidnet_deploy.conversion.builder import Builder
from pidnet_deploy.conversion.graph import rename
from pidnet_deploy.evaluation.onnx_check import open_session
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.runtime.backends import native as engine
from pidnet_deploy.runtime.base import PhaseTimer
from tests.support import AVX2, needs_native

pytestmark = needs_native


def logits(segmenter, image):
    return segmenter._engine.logits(image[None], PhaseTimer())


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
        found = [logits(segmenter, image) for segmenter in engines]
        assert_close(found[0], stock(image[None])[LOGITS])
        assert all(np.array_equal(found[0], other) for other in found[1:])


def test_only_a_few_sizes_keep_their_memory(runners):
    segmenter = runners[1][0]
    for width in range(20, 30):
        segmenter.predict(np.zeros((20, width, 3), np.uint8))
    assert len(segmenter._engine._workspaces) == engine._KEPT_SIZES


@pytest.mark.parametrize(("variant", "target"), [("m", host()), ("l", host()), ("s", AVX2)])
def test_other_variants_and_narrower_vectors(variant, target, monkeypatch):
    monkeypatch.setattr(engine, "host", lambda: target)
    file = export_onnx("random", variant=variant, size=(150, 203), output="logits").path
    image = street_scene((150, 203))
    with Segmenter(file, backend="native") as segmenter:
        assert_close(logits(segmenter, image), open_session(file.read_bytes())(image[None])[LOGITS])


def test_it_is_the_default_and_fuses_all_between_the_convs(small_onnx):
    with Segmenter(small_onnx, device="cpu") as segmenter:
        assert segmenter.backend == "native"
        kinds = [type(kernel).__name__ for kernel in segmenter._engine._model.kernels]
    assert kinds.count("Stem") == 1
    assert (
        kinds.count("Pointwise") <= 12
    )  # two for Pag, one for Light-Bag, the rest for the pyramid


def test_what_it_cannot_run_goes_to_a_backend_that_can(small_onnx, monkeypatch):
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

    monkeypatch.setattr(engine, "host", lambda: Target("cortex-a78", "+neon"))
    assert Segmenter(small_onnx, device="cpu").backend == "openvino"
