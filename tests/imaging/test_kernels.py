import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from pidnet_deploy import CheckError
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging import reference
from pidnet_deploy.imaging.mask import decode_mask
from pidnet_deploy.imaging.placement import Placement

WORKERS = Workers(3)
sizes = st.tuples(st.integers(1, 90), st.integers(1, 90))
small = st.tuples(st.integers(1, 12), st.integers(1, 12))
seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def assert_best_class(mask, logits, aligned=True, placement=None):
    scores = reference.upsample(logits, placement or Placement.fit(mask.shape, None), aligned)
    np.testing.assert_allclose(
        np.take_along_axis(scores, mask[None], 0)[0], scores.max(0), atol=1e-5
    )


@given(small, sizes, st.sampled_from([1, 2, 11, 256]), st.booleans(), seeds)
def test_the_mask_is_the_argmax_of_the_upsampled_logits(source, size, classes, aligned, rng):
    logits = rng.normal(size=(classes, *source)).astype(np.float32)
    assert_best_class(
        decode_mask(logits, Placement.fit(size, None), aligned, WORKERS), logits, aligned
    )
    scores = torch.tensor(logits)[None].double()
    scores = functional.interpolate(scores, size, mode="bilinear", align_corners=aligned)
    assert_best_class(scores[0].argmax(0).numpy(), logits, aligned)


@pytest.mark.parametrize("aligned", [True, False])
def test_a_large_mask_is_whole_across_threads(aligned):
    logits = np.random.default_rng(0).normal(size=(5, 67, 101)).astype(np.float32)
    assert_best_class(
        decode_mask(logits, Placement.fit((1001, 1203), None), aligned, WORKERS), logits, aligned
    )


def test_a_class_that_wins_no_corner_can_win_between_them():
    logits = np.array([[[9, 0]], [[0, 9]], [[6, 6]]], np.float32)
    assert decode_mask(logits, Placement.fit((1, 5), None), True, WORKERS).tolist() == [
        [0, 0, 2, 1, 1]
    ]


def test_a_tie_goes_to_the_first_class():
    logits = np.zeros((3, 4, 4), np.float32)
    logits[0] = -1
    assert (decode_mask(logits, Placement.fit((30, 30), None), True, WORKERS) == 1).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_give_no_mask(value):
    logits = np.zeros((3, 4, 4), np.float32)
    logits[1, 3, 3] = value
    with pytest.raises(CheckError, match="NaN"):
        decode_mask(logits, Placement.fit((30, 30), None), True, WORKERS)


@given(small, sizes, sizes, st.booleans(), seeds)
def test_the_mask_leaves_out_the_padding(source, image, size, aligned, rng):
    logits, placement = rng.normal(size=(5, *source)).astype(np.float32), Placement.fit(image, size)
    assert_best_class(decode_mask(logits, placement, aligned, WORKERS), logits, aligned, placement)


@pytest.mark.parametrize("aligned", [True, False])
def test_a_padded_images_scores_are_a_crop_of_the_inputs(aligned):
    logits = np.random.default_rng(0).normal(size=(2, 8, 12)).astype(np.float32)
    scores = reference.upsample(logits, Placement.fit((41, 96), (64, 96)), aligned)
    whole = reference.bilinear(logits, (64, 96), align_corners=aligned)
    np.testing.assert_allclose(scores, whole[:, :41], atol=1e-5)
