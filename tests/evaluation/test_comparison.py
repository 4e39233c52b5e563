"""The comparison and the gate, on made-up masks and logits."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Weights
from pidnet_deploy.evaluation.budget import Budget
from pidnet_deploy.evaluation.comparison import Comparator, Prediction, compare
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.evaluation.gate import GATES
from pidnet_deploy.imaging.reference import bilinear
from pidnet_deploy.models.registry import find_variant

NAMES = ["a", "b", "c", "d"]
seeds = st.integers(0, 2**32 - 1)


def smooth(rng, size=(32, 32)):
    return bilinear(rng.normal(0, 5, (4, 6, 6)).astype(np.float32), size, align_corners=True)


def mask_of(logits):
    return logits.argmax(0).astype(np.uint8)


def compare_masks(*images):
    comparator = Comparator(NAMES, None, 8)
    for engine, baseline, labels in images:
        comparator.add(Prediction(engine), Prediction(baseline), labels.astype(np.int16))
    return comparator.result()


def compare_logits(engine, baseline):
    comparator = Comparator(NAMES, None, 8)
    comparator.add(*(Prediction(mask_of(baseline), logits) for logits in (engine, baseline)))
    return comparator.result()


def noisy_image(rng):
    logits = smooth(rng)
    return [mask_of(logits + rng.normal(0, noise, logits.shape)) for noise in (1, 0.5, 0)]


def test_stray_pixels_of_an_absent_class_hardly_count():
    labels = np.arange(90_000).reshape(300, 300) // 30_000
    engine = labels.astype(np.uint8)
    engine[0, :8] = 3
    found = compare_masks((engine, labels.astype(np.uint8), labels))
    assert found.miou_drop == pytest.approx(100 * 8 / 90_000)
    assert (found.classes["d"].iou, GATES["int8"].failures(found)) == (None, [])


@given(seeds, st.integers(2, 40))
def test_repeating_a_frame_does_not_narrow_the_interval(seed, copies):
    image = noisy_image(np.random.default_rng(seed))
    once, repeated = compare_masks(image), compare_masks(*[image] * copies)
    assert repeated.distinct_images == 1
    assert repeated.miou_drop_interval == pytest.approx(once.miou_drop_interval)
    assert once.miou_drop_interval[0] < once.miou_drop < once.miou_drop_interval[1]


def test_few_images_and_absent_classes_are_named():
    mask = mask_of(smooth(np.random.default_rng(0))) % 3
    few, absent = (
        Budget().gate("int8", NAMES, labels_decide=True).notes(compare_masks((mask, mask, mask)))
    )
    assert "one image is too few" in few
    assert "of d: left out of mIoU, and not" in absent


def test_a_large_constant_error_is_no_shift():
    logits = smooth(np.random.default_rng(0))
    assert compare_logits(logits - 500 * np.eye(4)[0, :, None, None], logits).logit_shift == (0, 0)


def test_distinct_images_narrow_the_interval():
    images = [noisy_image(np.random.default_rng(seed)) for seed in range(64)]
    few, many = (np.ptp(compare_masks(*images[:count]).miou_drop_interval) for count in (4, 64))
    assert many < few / 3


@given(seeds)
def test_an_offset_common_to_all_classes_is_no_error(seed):
    logits = smooth(rng := np.random.default_rng(seed))
    found = compare_logits(logits + rng.normal(0, 9, logits.shape[1:]), logits)
    assert GATES["fp32"].failures(found) == []


@given(seeds, st.sampled_from([1, 2]), st.sampled_from([-1, 1]))
def test_a_shift_is_measured(seed, axis, step):
    logits = smooth(np.random.default_rng(seed))
    found = compare_logits(logits.take(np.arange(32) - step, axis, mode="clip"), logits)
    assert found.logit_shift[axis - 1] == pytest.approx(step, abs=0.35)


@pytest.mark.parametrize(
    ("precision", "agreement", "drop"),
    [("fp32", 0.9999, 0.02), ("fp16", 0.995, 0.2), ("bf16", 0.995, 0.2), ("int8", 0.98, 0.5)],
)
def test_each_precisions_limits(precision, agreement, drop):
    mask, failures = mask_of(smooth(np.random.default_rng(0))), GATES[precision].failures
    found = compare_masks((mask, mask, mask))
    assert not failures(replace(found, agreement=agreement, miou_drop=drop))
    assert len(failures(replace(found, agreement=agreement - 1e-6))) == 1
    assert len(failures(replace(found, miou_drop=drop + 0.01))) == 1


@pytest.mark.parametrize(("stride", "fails"), [(4, True), (8, False)])
def test_the_allowance_for_rounding_follows_the_output_stride(stride, fails):
    baseline = np.zeros((200, 200), np.uint8)
    baseline[:10, :10] = 1
    comparator = Comparator(NAMES, None, stride)
    comparator.add(Prediction(np.zeros_like(baseline)), Prediction(baseline))
    assert bool(GATES["int8"].failures(comparator.result())) == fails


@pytest.mark.parametrize(("size", "has_logits"), [((16, 16), True), ((32, 32), False)])
def test_logits_are_compared_only_between_models_of_one_size(size, has_logits):
    def model(size, winner):
        logits = np.eye(4, dtype=np.float32)[winner, :, None, None] * np.ones((2, 2))
        prediction = Prediction(np.full((16, 16), winner, np.uint8), logits)
        return SimpleNamespace(size=size, predict=lambda example: prediction)

    card = find_variant("s").card(dict.fromkeys(NAMES, (0, 0, 0)), Weights("w", ""))
    seen, scenes = [], EvalSet(None, card, (16, 16))
    observer = SimpleNamespace(add=lambda _, a, b: seen.append((a.mask[0, 0], b.mask[0, 0])))
    result = compare(scenes, model((16, 16), 1), model(size, 2), [observer]).result()
    assert (seen, result.agreement, result.classes["c"].lost_pixels) == ([(1, 2)] * 4, 0, 1024)
    assert (result.logit_error is not None) == has_logits
