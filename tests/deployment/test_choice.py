import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pidnet_deploy import PidnetError
from pidnet_deploy.deployment import choice
from pidnet_deploy.deployment.choice import Rung, accuracy_of, figures
from pidnet_deploy.evaluation.comparison import ClassComparison, Comparison
from pidnet_deploy.evaluation.results import Candidate, CandidateFigures
from pidnet_deploy.evaluation.timing import Latency


def engine(miou, p50, p99=None, size=(96, 128), weights="a", labelled_classes=2):
    classes = {str(n): ClassComparison(1, 0, None, 1, miou, miou) for n in range(labelled_classes)}
    score = Comparison(
        images=1, output_stride=8, cell_pixels=64, agreement=0.9, classes=classes, miou=miou
    )
    found = CandidateFigures(Latency(p50, p50, p99 or p50, p50, 300), 0.9, miou, 0, score)
    return Candidate("native", "cpu", "fp32", size, figures=found, weights=weights)


def time(candidate):
    return figures(candidate).latency_ms


limits = st.floats(1, 40)
engines = st.lists(
    st.builds(
        lambda miou, p50, tail, side: engine(miou / 20, p50, p50 * tail, (side, side)),
        st.integers(1400, 1410),
        st.floats(1, 30),
        st.floats(1, 2),
        st.sampled_from([64, 96, 128]),
    ),
    max_size=10,
)


@given(engines, limits)
def test_the_choice_fits_and_nothing_that_fits_beats_it(candidates, limit):
    chosen, fitting = (
        choice.choose(candidates, limit),
        [c for c in candidates if time(c).p99 <= limit],
    )
    assert (chosen is None) == (not fitting)
    for other in fitting:
        assert time(chosen).p99 <= limit
        assert accuracy_of(other) - accuracy_of(chosen) < 0.1001
        assert accuracy_of(other) < accuracy_of(chosen) or time(other).p50 >= time(chosen).p50


@given(engines, limits, st.data())
def test_neither_the_order_nor_a_higher_limit_costs_accuracy(candidates, limit, data):
    if chosen := choice.choose(candidates, limit):
        again = choice.choose(data.draw(st.permutations(candidates)), limit)
        assert (accuracy_of(again), time(again).p50) == (accuracy_of(chosen), time(chosen).p50)
        assert accuracy_of(choice.choose(candidates, 2 * limit)) > accuracy_of(chosen) - 0.1001


def test_noise_goes_to_the_faster_and_a_long_tail_does_not_fit():
    fp32, int8, small = engine(76.01, 9), engine(76.0, 4, 12), engine(70, 1)
    chosen = [choice.choose([fp32, int8, small], limit) for limit in (12, 10, 8, 0.5, None)]
    assert chosen == [int8, fp32, small, None, small]


def test_agreement_ranks_where_miou_is_missing_or_misleads():
    assert [accuracy_of(engine(55, 1, labelled_classes=n)) for n in (0, 1, 2)] == [90, 90, 55]


@given(*[st.tuples(st.integers(1, 4096), st.integers(1, 4096))] * 2)
def test_the_ladder_is_short_and_descends_in_the_frames_shape(top, frame):
    sizes = choice.ladder(top, frame)
    areas = [math.prod(size) for size in (top, *sizes)]
    assert len(sizes) <= 6
    assert areas == sorted({*areas}, reverse=True)
    for height, width in sizes:
        assert (height % 8, width % 8, min(height, width, 32)) == (0, 0, 32)
        assert abs(height * frame[1] - width * frame[0]) <= 4 * sum(frame)


def test_the_ladder_of_camvid():
    expected = [(288, 384), (224, 304), (176, 240), (144, 192), (112, 152), (88, 120)]
    assert choice.ladder((360, 480), (360, 480)) == expected


def test_a_size_is_built_only_if_it_can_matter():
    rungs = [Rung("a", (side, side), side) for side in (90, 50, 10)]
    built = [engine(95, 100, size=(100, 100)), engine(95, 1e4, weights="other")]

    def is_built(to_beat, limit):
        return [not choice.why_not_build(r, rungs, built, to_beat, limit) for r in rungs]

    assert is_built(0, 80) == [True, True, True]
    assert is_built(50, 80) == [True, False, False]
    assert is_built(0, 30) == [False, True, True]
    assert is_built(0, 0.01) == [False, False, True]


def test_the_most_accurate_in_easy_reach_is_compressed_on_its_fastest_engine():
    large, small = engine(76, 40, size=(4, 4)), engine(50, 11, size=(1, 1))
    fp32, int8 = engine(70.1, 18, size=(2, 2)), engine(70, 10, 15, size=(2, 2))
    too_slow = [large, fp32, int8, small]
    assert [choice.choose_to_compress(too_slow, limit) for limit in (10, 1)] == [int8, small]
    assert choice.needed_speedup(int8, 10) == pytest.approx(1.65)
    assert choice.choose_to_compress([], 10) is None


@pytest.mark.parametrize("limit", [0, -1, math.nan, math.inf, "5", True])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(PidnetError, match="--max-latency is in milliseconds"):
        choice.check_max_latency(limit)
