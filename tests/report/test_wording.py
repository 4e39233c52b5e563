from pathlib import Path

from pidnet_deploy.evaluation.results import Candidate
from pidnet_deploy.report.summaries import counted, training_summary
from pidnet_deploy.report.wording import describe_candidate, number


def test_figures_and_counts():
    assert [number(value) for value in (None, -0.004, 1.006)] == ["-", "0.00", "1.01"]
    assert [counted(count, "image") for count in (1, 1200)] == ["1 image", "1,200 images"]


def test_two_plans_of_one_precision_have_different_names():
    plans = [
        Candidate("tensorrt", "cuda", "fp16", (2, 3), m, "a.plan") for m in ("kernel", "graph")
    ]
    assert [*map(describe_candidate, plans)] == [
        "tensorrt on cuda, FP16, 2x3, mask in our kernel",
        "tensorrt on cuda, FP16, 2x3, mask in the graph",
    ]


def test_a_training_run_is_summarised_in_its_own_metric():
    best = Path("run/best.safetensors")
    assert training_summary(best, 71.234, True) == f"Wrote {best}: validation accuracy 71.23"
    assert training_summary(best, 5, False).endswith(
        "5.00\nLook at curves.svg and samples.png in run"
    )
