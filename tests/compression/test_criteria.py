"""The search's decisions, on made-up trials."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pidnet_deploy.compression.criteria import Criteria
from pidnet_deploy.compression.search import next_target

GATE = SimpleNamespace(failures=lambda scores, needs_proof: ["too low"] if scores.miou < 70 else [])


def trial(speedup, miou, recovered=True):
    return SimpleNamespace(
        speedup=speedup, recovered=recovered, comparison=SimpleNamespace(miou=miou)
    )


@given(st.floats(1.3, 7))
def test_the_search_closes_in_on_the_fastest_that_passes(limit):
    criteria, trials = Criteria(None, GATE, True), []
    for _ in range(8):
        speedup = criteria.next_speedup(trials)
        trials += [trial(speedup, 50, False), trial(speedup, 71 if speedup <= limit else 69)]
    assert limit / 1.06 < criteria.best(trials).speedup <= limit


def test_the_closest_is_kept_where_none_passes():
    trials = [trial(2.1, 65, False), trial(1.9, 69), trial(2.1, 60), trial(2.1, 62)]
    assert Criteria(2, GATE, True).best(trials) is trials[3]
    assert Criteria(None, GATE, True).best(trials) is trials[1]
    assert Criteria(2, GATE, True).failures(trials[1])[0].endswith("and 2x was asked for")


def test_a_network_that_is_no_faster_does_not_pass():
    assert "gains nothing" in Criteria(None, GATE, True).failures(trial(0.99, 80))[0]


def test_the_next_target_allows_for_a_fixed_overhead():
    def speedup(cost):
        return (1000 + 100) / (cost + 100)

    assert speedup(next_target(1000, 400, speedup(400), 2.5)) == pytest.approx(2.5)
