"""Frames of any size, shape and pixel format, through `Segmenter`."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pidnet_deploy import PidnetError, Segmenter, build_engine, export_onnx
from pidnet_deploy.evaluation.confusion import Confusion
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.runtime.tiles import spans
from tests.imaging.frames import SPACES, encode
from tests.runtime import stride_four

SCENE = street_scene((360, 480))


@pytest.fixture(scope="module")
def segmenter(packaged_onnx):
    with Segmenter(packaged_onnx) as opened:
        yield opened


@pytest.fixture(scope="module")
def camvid(shared):
    def read(folder):
        return [np.asarray(Image.open(f)) for f in sorted((shared / "camvid" / folder).iterdir())]

    return read("val"), [np.where(ids < 11, ids.astype(np.int16), -1) for ids in read("valannot")]


def miou(masks, labels):
    confusion = Confusion(11)
    for mask, truth in zip(masks, labels, strict=True):
        confusion.add(truth, mask)
    return confusion.miou()


def masks(segmenter, images, **options):
    return [result.mask for result in segmenter.stream(images, **options)]


def enlarged(image, factor):
    return np.asarray(Image.fromarray(image).resize((480 * factor, 360 * factor), Image.BICUBIC))


def test_weights_run_at_their_trained_size_unless_one_is_given(segmenter):
    dynamic, large = export_onnx(size="dynamic").path, enlarged(SCENE, 2)
    for model, backend in (("camvid", None), ("camvid", "torch"), (dynamic, None)):
        with Segmenter(model, backend=backend) as opened:
            assert opened.size == (360, 480)
            assert (opened.predict(large).mask == segmenter.predict(large).mask).mean() > 0.9999
    for size, logits in (("original", (8, 8)), ((128, 256), (16, 16))):
        with pickle.loads(pickle.dumps(Segmenter(dynamic, size=size))) as opened:
            assert opened.logits(SCENE[:64, :64]).shape == (11, *logits)
    with pytest.raises(PidnetError, match="fixed at 360x480"):
        Segmenter(segmenter.path, size="original")
    pytest.importorskip("tensorrt_rtx")
    card = build_engine(dynamic).card
    assert card.trained_size == card.plan.usual[1:] == (360, 480)
    assert build_engine(dynamic, min_shape=(720, 960)).card.trained_size is None


@pytest.mark.parametrize("crop", [np.s_[:, 139:341], np.s_[107:252]], ids=["portrait", "wide"])
def test_another_shape_scores_as_an_engine_of_its_own_does(segmenter, camvid, crop):
    images, labels = ([each[crop] for each in column[::10]] for column in camvid)
    with Segmenter("camvid", size="original") as own:
        assert miou(masks(segmenter, images), labels) > miou(masks(own, images), labels) - 1


def test_noise_in_a_large_frame_is_averaged_away(segmenter, camvid):
    images, labels = (column[::17] for column in camvid)
    noise = np.random.default_rng(0).normal(0, 12, (1800, 2400, 3)).astype(np.float32)
    clean = [enlarged(image, 5) for image in images]
    noisy = ((image + noise + 0.5).clip(0, 255).astype(np.uint8) for image in clean)
    scores = [miou([m[2::5, 2::5] for m in masks(segmenter, x)], labels) for x in (clean, noisy)]
    assert scores[1] > scores[0] - 1.5


@pytest.mark.parametrize("format", ["nv12", "yuyv", "i420"])
def test_yuv_gives_the_mask_of_its_rgb(segmenter, camvid, format):
    image = camvid[0][0]
    expected = segmenter.predict(image).mask
    for space in SPACES[:4:3]:
        options, frame = {"format": format, **space._asdict()}, encode(image, format, space)
        result = segmenter.predict(frame, **options)
        assert (result.mask == expected).mean() > 0.99
        assert np.array_equal(result.mask, segmenter.predict(result.image).mask)
        assert np.abs(result.overlay(0).astype(int) - image).mean() < 2
        wide = np.pad(frame, [(0, 0), (0, 32)] + [(0, 0)] * (frame.ndim - 2))
        (buffer := segmenter.buffer(360, 480, format))[...] = frame
        for mask in masks(segmenter, [wide[:, :480], buffer, np.asfortranarray(frame)], **options):
            assert np.array_equal(mask, result.mask)


@pytest.mark.parametrize("format", ["rgb", "bgr", "nv12", "yuyv"])
def test_a_region_is_the_cropped_image(segmenter, format):
    frame = encode(SCENE, format)
    whole = segmenter.predict(frame, format=format).image
    result = segmenter.predict(frame, format=format, roi=(101, 33, 379, 120))
    assert np.array_equal(result.image, whole[33:153, 101:])
    expected = segmenter.predict(whole[33:153, 101:], bgr=format == "bgr")
    # YUV is resized before it becomes RGB, which rounds differently.
    assert (result.mask == expected.mask).mean() >= (1 if frame.shape[2:] == (3,) else 0.98)


@pytest.mark.parametrize(
    ("image", "options", "words"),
    [
        (SCENE, {"roi": (400, 0, 81, 10)}, "outside the image"),
        *(
            (SCENE, {"roi": r}, "whole pixels")
            for r in [(0, 0, 0, 5), (-1, 0, 5, 5), (0.5,) * 4, 4]
        ),
        (SCENE, {"format": "nv21"}, "format"),
        (SCENE, {"format": "nv12"}, r"height \* 3 // 2"),
        (SCENE[:, 1:, :2], {"format": "yuyv"}, "even width"),
        (SCENE[..., :2], {}, 'format="yuyv"'),
        (SCENE[..., 0] / 2, {"format": "nv12"}, "uint8"),
        (SCENE[:0, :, 0], {"format": "nv12"}, "no pixels"),
        (SCENE, {"format": "rgb", "bgr": True}, "disagree"),
        (SCENE, {"matrix": "bt709"}, "YUV"),
        (SCENE[..., 0], {"format": "nv12", "matrix": "srgb"}, "matrix"),
        ("a.png", {"format": "nv12"}, "for arrays"),
    ],
)
def test_a_frame_that_does_not_fit_its_options_is_refused(segmenter, image, options, words):
    with pytest.raises(PidnetError, match=words):
        segmenter.predict(image, **options)


@given(st.integers(1, 2048), st.integers(1, 256))
def test_tiles_overlap_and_their_weights_sum_to_one(total, tile):
    sums, end = np.zeros(total), 0
    for start, weights in spans(total, tile):
        assert start == 0 or end - start >= tile // 4
        sums[start : (end := start + len(weights))] += weights
    np.testing.assert_allclose(sums, 1, atol=1e-6)


@pytest.mark.parametrize("size", [(201, 333), (30, 333), (20, 20)])
def test_tiles_leave_no_seams(size):
    """This network sees only 3x3 pixels, so tiles must give what one pass over the image does."""
    image = street_scene(size)
    with Segmenter(stride_four.write("four.onnx"), tile=True) as tiled:
        result = tiled.predict(image)
        assert np.array_equal(tiled.predict_batch([image])[0].mask, result.mask)
    whole = stride_four.network(image)
    assert result.logits.shape == whole.shape
    error = np.abs(result.logits - whole)[:, :-1, :-1]
    assert error.max() < 0.2 * np.abs(whole).max()
    assert np.median(error) < 1e-5


def test_tiles_score_as_one_pass_over_a_mosaic_does(segmenter, camvid):
    images, labels = (column[::26] for column in camvid)
    image, truth = (np.vstack([np.hstack(x[:2]), np.hstack(x[2:])]) for x in (images, labels))
    with Segmenter("camvid", tile=True) as tiled, Segmenter("camvid", size="original") as whole:
        assert miou(masks(tiled, [image]), [truth]) > miou(masks(whole, [image]), [truth]) - 2
        assert np.array_equal(tiled.predict(images[0]).mask, segmenter.predict(images[0]).mask)


def test_smoothing_lessens_flicker_and_keeps_the_score(segmenter, camvid):
    images, labels = (column[:16] for column in camvid)
    plain, smooth = masks(segmenter, images), masks(segmenter, images, smooth=True)
    steady = np.diff(labels, axis=0) == 0
    flicker = [(np.diff(each, axis=0) != 0)[steady].mean() for each in (plain, smooth)]
    assert flicker[1] < 0.9 * flicker[0]
    assert miou(smooth, labels) > miou(plain, labels) - 1
    assert np.array_equal(smooth[:3], masks(segmenter, images[:3], smooth=True, read_ahead=False))
    other = images[2][:200]
    last = masks(segmenter, [images[0], other], smooth=0.9)[1]
    assert np.array_equal(last, segmenter.predict(other).mask)
    with pytest.raises(PidnetError, match="0 to 10"):
        segmenter.stream(images, smooth=-1)
