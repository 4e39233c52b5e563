"""The comparison and the gate, on made-up masks and logits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pidnet_deploy import PidnetError
from pidnet_deploy.evaluation.budget import Budget
from pidnet_deploy.evaluation.comparison import Comparator, Prediction
from pidnet_deploy.evaluation.confusion import Confusion
from pidnet_deploy.evaluation.gate import GATES
from pidnet_deploy.evaluation.label_check import check_labels
from pidnet_deploy.evaluation.output_check import follows_from_logits
from pidnet_deploy.imaging.reference import bilinear

NAMES = ["a", "b", "c", "d"]
seeds = st.integers(0, 2**32 - 1)


def smooth(rng, size=(32, 32)):
    return bilinear(rng.normal(0, 5, (4, 6, 6)).astype(np.float32), size, align_corners=True)


def mask_of(logits):
    return logits.argmax(0).astype(np.uint8)


def compare(*images):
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
    found = compare((engine, labels.astype(np.uint8), labels))
    assert found.miou_drop == pytest.approx(100 * 8 / 90_000)
    assert (found.classes["d"].iou, GATES["int8"].failures(found)) == (None, [])


@given(seeds, st.integers(2, 40))
def test_repeating_a_frame_does_not_narrow_the_interval(seed, copies):
    image = noisy_image(np.random.default_rng(seed))
    once, repeated = compare(image), compare(*[image] * copies)
    assert repeated.distinct_images == 1
    assert repeated.miou_drop_interval == pytest.approx(once.miou_drop_interval)
    assert once.miou_drop_interval[0] < once.miou_drop < once.miou_drop_interval[1]


def test_few_images_and_absent_classes_are_named():
    mask = mask_of(smooth(np.random.default_rng(0))) % 3
    few, absent = (
        Budget().gate("int8", NAMES, labels_decide=True).notes(compare((mask, mask, mask)))
    )
    assert ("one image is too few" in few, "of d: left out of mIoU, and not" in absent) == (
        True,
        True,
    )


def test_probabilities_are_checked_by_value():
    logits = smooth(np.random.default_rng(0), (4, 4))
    scores = np.exp(bilinear(logits, (32, 32), align_corners=True))
    assert follows_from_logits(scores / scores.sum(0), logits, True)
    assert not follows_from_logits(scores / scores.sum(0) / 2, logits, True)


def test_a_large_constant_error_is_no_shift():
    logits = smooth(np.random.default_rng(0))
    assert compare_logits(logits - 500 * np.eye(4)[0, :, None, None], logits).logit_shift == (0, 0)


def test_distinct_images_narrow_the_interval():
    images = [noisy_image(np.random.default_rng(seed)) for seed in range(64)]
    few, many = (np.ptp(compare(*images[:count]).miou_drop_interval) for count in (4, 64))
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
    found = compare((mask, mask, mask))
    assert not failures(replace(found, agreement=agreement, miou_drop=drop))
    assert len(failures(replace(found, agreement=agreement - 1e-6))) == 1
    assert len(failures(replace(found, miou_drop=drop + 0.01))) == 1


@given(st.sampled_from([*GATES]), st.floats(0, 1), st.floats(0, 1))
def test_asking_for_less_agreement_never_tightens_a_limit(precision, a, b):
    loose, strict = (Budget(min_agreement=x).gate(precision, NAMES) for x in sorted((a, b)))
    assert loose.max_logit_error >= strict.max_logit_error >= GATES[precision].max_logit_error
    assert (loose.max_class_loss or 1) >= (strict.max_class_loss or 1)


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"max_class_drop": -1}, "--max-class-drop is in points"),
        ({"max_class_drop": {"a": float("nan")}}, "--max-class-drop is in points"),
        ({"max_class_drop": {"e": 1}}, "names 'e', and the classes are a, b"),
        ({"min_miou": 0.75}, "pass 75"),
        ({"min_agreement": "1"}, "--min-agreement"),
    ],
)
def test_limits_that_make_no_sense(limits, cause):
    with pytest.raises(PidnetError, match=cause):
        Budget(**limits).gate("fp32", NAMES)


@pytest.mark.parametrize(
    ("counts", "fits"),
    [
        ([[9900, 50], [35, 15]], True),  # a small object, found poorly
        ([[1000, 1], [0, 0]], True),  # no object in these images
        ([[900, 100], [0, 0]], False),  # masks that were exported empty
        ([[9950, 0], [50, 0]], False),  # an mIoU of 50 for finding nothing
        ([[10, 9000], [990, 0]], False),  # the two classes exchanged
    ],
)
def test_chance_follows_the_share_of_each_class(counts, fits):
    scores = Confusion(2)
    scores.counts += counts
    try:
        check_labels(scores, ["background", "crack"], "PyTorch")
    except PidnetError:
        assert not fits
    else:
        assert fits
