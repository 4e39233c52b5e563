"""The bench's report as text."""

from collections.abc import Callable

from pidnet_deploy.artifacts.card import format_size
from pidnet_deploy.evaluation.gate import format_interval
from pidnet_deploy.evaluation.results import Measurements, Report

PHASE_NAMES = {
    "preprocess": "pre-processing",
    "transfers": "transfers",
    "network": "network",
    "mask": "mask",
}


def number(value: float | None, digits: int = 2) -> str:
    """Write a figure that may be missing."""
    return "-" if value is None else f"{value:.{digits}f}"


def format_report(report: Report) -> str:
    """Return the table that `pidnet-bench` prints."""
    sides = (report, report.baseline)
    rows: list[tuple[str, ...]] = [("", "engine", "baseline")]

    def row(label: str, value: Callable[[Measurements], str]) -> None:
        rows.append((label, *map(value, sides)))

    row("backend", lambda side: side.backend)
    row("device", lambda side: side.device)
    row("precision", lambda side: side.precision.upper())
    if report.busy:
        rows.append(("machine", "BUSY", "BUSY"))
    row("latency p50, ms", lambda side: number(side.latency_ms.p50))
    for phase, label in PHASE_NAMES.items():
        rows.append((f"  {label}", *(number(side.phases_ms.get(phase)) for side in sides)))
    row("latency p90, ms", lambda side: number(side.latency_ms.p90))
    row("latency p99, ms", lambda side: number(side.latency_ms.p99))
    row("timed calls", lambda side: str(side.latency_ms.calls))
    row("FPS", lambda side: number(side.fps, 1))
    rows.append(("FPS with stream()", number(report.stream_fps, 1), "-"))
    row("peak memory, MiB", lambda side: number(side.memory.host_mib, 0))
    if report.memory.gpu_mib is not None:
        row("GPU memory, MiB", lambda side: number(side.memory.gpu_mib, 0))
    if report.iou:
        row("mIoU, %", lambda side: number(side.miou))
        for name in report.iou:
            rows.append((f"  {name}", *(number((side.iou or {}).get(name)) for side in sides)))
    width = max(len(cells[0]) for cells in rows)

    return "\n".join(
        [
            f"Engine:   {report.engine} ({report.card.describe()})",
            *[f"Against:  {report.peer()}"] * bool(report.against),
            f"Data:     {report.data}",
            f"Timed:    a {format_size(report.image_size)} image in host memory to its mask in"
            f" host memory, {report.threads} threads",
            f"Machine:  {report.machine.hardware()}",
            f"Versions: {report.machine.software()}",
            "",
            *(f"{label:<{width}}{ours:>13}{theirs:>13}" for label, ours, theirs in rows),
            "",
            *(f"Note: {note}." for note in report.notes),
            f"Gate: {report.gate.describe(report.comparison)}.",
            f"{'PASS' if report.passed else 'FAIL'}: {verdict(report)}",
        ]
    )


def verdict(report: Report) -> str:
    """Say how the engine did, or why it failed."""
    parts = [f"{report.agreement:.3%} of pixels agree"]
    if (error := report.comparison.logit_error) is not None:
        parts.append(f"logits are within {100 * error:.2g}%" if error >= 1e-4 else "logits match")
    if report.miou_drop is not None:
        parts.append(
            f"mIoU is {number(report.miou)}, a drop of {round(report.miou_drop, 3) + 0:.3f}"
            f" ({format_interval(report.comparison)})"
        )
    if report.speed_up is not None:
        parts.append(
            f"{report.precision.upper()} runs {report.speed_up:.2f}x as fast as {report.peer()}"
        )
    return f"{'; '.join(report.failures or parts)}."
