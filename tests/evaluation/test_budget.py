import pytest
from hypothesis import given
from hypothesis import strategies as st

from pidnet_deploy import PidnetError
from pidnet_deploy.evaluation.budget import Budget
from pidnet_deploy.evaluation.gate import GATES

NAMES = ["a", "b", "c", "d"]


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
def test_invalid_limits_are_refused(limits, cause):
    with pytest.raises(PidnetError, match=cause):
        Budget(**limits).gate("fp32", NAMES)
