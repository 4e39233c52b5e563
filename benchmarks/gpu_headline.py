"""The few GPU figures that matter most, each beside its goal."""

from dataclasses import dataclass
from typing import Any

OURS, AUTHORS = "ours, cuda, FP16", "the authors' pipeline, FP32 with TF32"


def compiled(mode: str) -> str:
    return f"torch.compile ({mode}), FP16"


@dataclass(frozen=True)
class Row:
    name: str
    value: float
    unit: str
    goal: float
    met: bool

    def __str__(self) -> str:
        verdict = "met" if self.met else "MISSED"
        return (
            f"{self.name}: {self.value:,.2f}{self.unit} (goal {self.goal:,}{self.unit}, {verdict})"
        )


def was_busy(stage: dict[str, Any]) -> bool:
    """Say whether other programs used the CPU's cores during one of a stage's timings."""
    figures = stage.get("figures") or {}
    timings = (figures.get(key, {}).values() for key in ("latency_ms", "in_turns_ms"))
    return any(latency.get("busy") for latencies in timings for latency in latencies)


def headline_rows(stages: dict[str, Any]) -> list[Row]:
    """Return the rows that have been measured so far. Without a passed check there are none."""
    if stages.get("check", {}).get("status") != "passed":
        return []

    def figures(stage: str) -> dict[str, Any]:
        found = stages.get(stage, {})
        return {} if was_busy(found) else found.get("figures") or {}

    rows = []
    if ms := figures("headline").get("network_ms"):
        rows.append(Row("The network alone", ms, " ms", 0.5, ms <= 0.5))
    if fps := figures("headline").get("stream_fps", {}).get("host"):
        rows.append(Row("stream(), from ordinary arrays", fps, " FPS", 2000, fps >= 2000))
    if ms := figures("compressed").get("network_ms"):
        rows.append(Row("The network alone, camvid-fast", ms, " ms", 0.5, ms <= 0.5))
    for stage, peer, goal in (
        ("headline", AUTHORS, 10),
        ("torch-compile", compiled("reduce-overhead"), 2),
        ("max-autotune", compiled("max-autotune"), 2),
    ):
        if peer in (latencies := figures(stage).get("in_turns_ms", {})):
            ratio = latencies[peer]["p50"] / latencies[OURS]["p50"]
            rows.append(Row(f"Image to mask, against {peer}", ratio, "x", goal, ratio >= goal))
    return rows
