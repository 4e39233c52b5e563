import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pidnet_deploy import Segmenter
from pidnet_deploy.imaging import reference
from pidnet_deploy.imaging.blend import blend, blend_i420
from pidnet_deploy.imaging.confidence import class_sums, confidence
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.polygons import trace_polygons
from pidnet_deploy.imaging.scene import street_scene
from tests.imaging.frames import SPACES, as_frame, encode
from tests.imaging.test_kernels import seeds, sizes, small
from tests.imaging.test_preprocessing import prepared


@given(small, sizes, sizes, st.sampled_from([0.1, 3, 1000]), st.booleans(), seeds)
def test_confidence_is_the_winners_softmax(source, image, size, spread, aligned, rng):
    logits = (spread * rng.normal(size=(7, *source))).astype(np.float32)
    placement = Placement.fit(image, size)
    exact = torch.tensor(reference.upsample(logits, placement, aligned)).softmax(0).amax(0)
    np.testing.assert_allclose(confidence(logits, placement, aligned), exact, atol=2e-4)


@pytest.mark.parametrize("threads", [2, 3, 64])
def test_confidence_is_the_same_on_any_number_of_threads(threads):
    logits = np.random.default_rng(0).normal(size=(5, 40, 50)).astype(np.float32)
    arguments = logits, Placement.fit((523, 611), (320, 400)), False
    assert np.array_equal(confidence(*arguments, threads), confidence(*arguments))


@given(sizes, st.sampled_from([1, 3, 256]), seeds)
def test_class_sums(size, classes, rng):
    mask, values = rng.integers(0, classes, size).astype(np.uint8), rng.random(size, np.float32)
    exact = np.bincount(mask.ravel(), values.ravel(), classes)
    np.testing.assert_allclose(class_sums(mask, values, classes), exact)


@given(st.integers(1, 9), st.integers(1, 140), st.sampled_from([1, 3]), seeds)
def test_blending_rows_that_differ_in_few_pixels(height, width, channels, rng):
    image = rng.integers(0, 256, (height, width, channels), np.uint8)
    palette = rng.integers(0, 256, (256, channels), np.uint8)
    mask = rng.integers(0, 256, (1, width), np.uint8).repeat(height, 0)
    mask[rng.random(mask.shape) < 0.02] = 255
    exact = (image.astype(int) * 192 + palette[mask].astype(int) * 64 + 128) >> 8
    assert np.array_equal(blend(image, mask, palette, 0.25), exact)


def winding(ring, size):
    """Count how often a ring goes clockwise around each pixel's centre."""
    steps = np.zeros((size[0], size[1] + 1), int)
    for (x, start), (next_x, stop) in zip(ring, np.roll(ring, -1, 0), strict=True):
        assert (x == next_x) != (start == stop)
        steps[min(start, stop) : max(start, stop), x] += np.sign(start - stop)
    return steps.cumsum(1)[:, :-1]


@given(small, st.sampled_from([2, 3, 256]), st.integers(1, 3), st.floats(0, 0.8), seeds)
def test_polygons_give_the_mask_exactly(size, classes, scale, filled, rng):
    import cv2

    mask = np.where(rng.random(size) < filled, classes - 1, rng.integers(0, classes, size))
    mask = mask.astype(np.uint8).repeat(scale, 0).repeat(scale, 1)
    for index, polygons in enumerate(trace_polygons(mask, classes)):
        count, regions = cv2.connectedComponents(np.uint8(mask == index), connectivity=4)
        assert len(polygons) == count - 1
        for outline, *holes in polygons:
            assert winding(outline, mask.shape).min() >= 0
            inside = sum(winding(ring, mask.shape) for ring in (outline, *holes))
            assert np.array_equal(inside, regions == regions.ravel()[inside.argmax()])
            assert (mask[inside == 1] == index).all()


def test_a_ring_has_an_outline_and_a_hole():
    mask = np.ones((3, 4), np.uint8)
    mask[1, 1:3] = 0
    [[[inner]], [[outline, hole]]] = trace_polygons(mask, 2)
    assert outline.tolist() == [[4, 0], [4, 3], [0, 3], [0, 0]]
    assert sorted(hole.tolist()) == sorted(inner.tolist()) == [[1, 1], [1, 2], [3, 1], [3, 2]]


@pytest.fixture(scope="module")
def result(packaged_onnx):
    with Segmenter(packaged_onnx) as segmenter:
        first = segmenter.predict(street_scene((200, 480)))
        segmenter.predict(street_scene((200, 480), 1))
    return first


def test_a_result_outlives_later_calls_and_its_segmenter(result):
    for each in (result, pickle.loads(pickle.dumps(result))):
        scores = torch.tensor(reference.upsample(each.scores, each.placement, True))
        assert (each.mask == scores.argmax(0).numpy()).mean() > 0.9999
        np.testing.assert_allclose(each.confidence, scores.softmax(0).amax(0), atol=1e-4)
        assert each.logits.shape == (11, 25, 60)
        assert each.areas() == {n: (each.mask == i).sum() for i, n in enumerate(each.classes)}
        for name, polygons in each.polygons().items():
            rings = [ring for polygon in polygons for ring in polygon]
            assert sum(winding(ring, (200, 480)).sum() for ring in rings) == each.areas()[name]


def test_a_legend_shows_each_colour_in_a_corner(result):
    plain, marked = result.overlay(), result.overlay(legend=True)
    assert np.array_equal(plain[:, 120:], marked[:, 120:])
    assert {*result.card.palette} <= {*map(tuple, marked[:, 6].tolist())}


@given(sizes, st.floats(0, 1), seeds)
def test_blending(size, alpha, rng):
    image, palette = (rng.integers(0, 256, (*shape, 3), np.uint8) for shape in (size, [256]))
    mask = np.where(rng.random(size) < 0.02, rng.integers(0, 256, size), 7).astype(np.uint8)
    exact = alpha * palette[mask] + (1 - alpha) * image
    assert np.abs(blend(image, mask, palette, alpha) - exact).max() <= 1.01


@pytest.mark.parametrize("space", SPACES)
def test_blending_in_yuv_gives_the_same_colours(space):
    rng = np.random.default_rng(0)
    image, palette = (rng.integers(0, 256, (*shape, 3), np.uint8) for shape in ((9, 9), [5]))
    image, mask = (x.repeat(2, 0).repeat(2, 1) for x in (image, image[..., 0] % 5))
    frame = blend_i420(as_frame(encode(image, "i420", space), "i420", space), mask, palette, 0.5)
    assert np.abs(prepared(frame).astype(int) - blend(image, mask, palette, 0.5)).max() <= 3
