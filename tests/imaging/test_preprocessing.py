import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from pidnet_deploy.imaging import reference
from pidnet_deploy.imaging.frames import Frame
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.resize import network_input
from pidnet_deploy.imaging.scene import street_scene
from tests.imaging.frames import SPACES, as_frame, encode, frames
from tests.imaging.test_kernels import WORKERS, seeds, sizes


def prepared(frame, size=None):
    return network_input(frame, Placement.fit(frame.size, size), WORKERS)


@given(frames(), sizes | st.just((700, 301)) | st.none())
def test_the_kernel_gives_the_references_bytes(frame, size):
    expected = reference.preprocess(frame, Placement.fit(frame.size, size))
    assert np.array_equal(prepared(frame, size), expected)


@pytest.mark.parametrize("format", ["rgb", "bgr", "nv12"])
@pytest.mark.parametrize("size", [(100, 333), (1200, 1100), (1000, 1100)])
def test_a_large_frame_is_whole_across_threads(format, size):
    frame = as_frame(encode(street_scene((1000, 1100)), format), format)
    expected = reference.preprocess(frame, Placement.fit(frame.size, size))
    assert np.array_equal(prepared(frame, size), expected)


@given(sizes, sizes, seeds)
def test_shrinking_is_opencvs_area_filter_and_enlarging_is_bilinear(a, b, rng):
    small, large = tuple(map(min, a, b)), tuple(map(max, a, b))
    image = rng.integers(0, 256, (*large, 3), np.uint8)
    exact = cv2.resize(image.astype(np.float32), small[::-1], interpolation=cv2.INTER_AREA)
    assert np.abs(reference.resize(image, small) - exact).mean() < 1
    image = image[: small[0], : small[1]]
    planes = torch.tensor(image).permute(2, 0, 1)[None].double()
    exact = functional.interpolate(planes, large, mode="bilinear")[0].permute(1, 2, 0).numpy()
    assert np.abs(reference.resize(image, large) - exact).max() <= 2


@given(st.integers(1, 16_384), st.integers(1, 16_384))
def test_a_flat_image_stays_flat_at_any_scale(source, target):
    first, weights = reference.box_filter(source, target)
    assert (weights.sum(1) == 256).all()
    assert first.min() >= 0
    assert first.max() + weights.shape[1] <= source


def test_another_aspect_ratio_is_mirrored_and_not_stretched():
    image = street_scene((20, 30))
    for rows, columns in ((70, 30), (20, 100)):
        padded = np.pad(image, [(0, rows - 20), (0, columns - 30), (0, 0)], "symmetric")
        assert np.array_equal(prepared(Frame.of(image), (rows, columns)), padded)
    assert Placement.fit((1080, 1920), (360, 480)).content == (270, 480)
    assert Placement.fit((16_384, 1), (360, 480)).content == (360, 1)


@pytest.mark.parametrize(
    ("format", "code"),
    [
        ("nv12", cv2.COLOR_YUV2RGB_NV12),
        ("yuyv", cv2.COLOR_YUV2RGB_YUYV),
        ("i420", cv2.COLOR_YUV2RGB_I420),
    ],
)
def test_yuv_is_opencvs_by_default(format, code):
    array = encode(np.random.default_rng(0).integers(0, 256, (40, 60, 3)), format)
    difference = prepared(as_frame(array, format)).astype(int) - cv2.cvtColor(array, code)
    assert np.abs(difference).max() <= 1
    assert abs(difference.mean()) < 0.1


@pytest.mark.parametrize("space", SPACES)
def test_each_matrix_and_range_gives_the_colours_back(space):
    image = np.random.default_rng(0).integers(0, 256, (9, 9, 3)).repeat(2, 0).repeat(2, 1)
    assert (
        np.abs(prepared(as_frame(encode(image, "nv12", space), "nv12", space)) - image).max() <= 2
    )
