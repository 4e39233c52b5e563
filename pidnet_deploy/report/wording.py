"""Results as text: the bench's table, and the phrases that the pages use too."""

from collections.abc import Callable

from pidnet_deploy.artifacts.card import format_size
from pidnet_deploy.evaluation.comparison import Comparison
from pidnet_deploy.evaluation.gate import Gate, format_interval
from pidnet_deploy.evaluation.results import ANY_DROP, Candidate, Measurements, Report

NO_LIMITS = "nothing"
PHASE_NAMES = {
    "preprocess": "pre-processing",
    "transfers": "transfers",
    "network": "network",
    "mask": "mask",
}


def number(value: float | None, digits: int = 2) -> str:
    """Write a figure that may be missing. One that rounds to zero has no minus sign."""
    return "-" if value is None else f"{round(value, digits) + 0:.{digits}f}"


def baseline_name(report: Report) -> str:
    """Name the baseline in one word."""
    return report.against or (report.card.weights.name if report.card.foreign else "PyTorch")


def describe_baseline(report: Report) -> str:
    """Name the baseline, with how it was run."""
    other = report.baseline
    size = f" at {format_size(report.baseline_size)}" if report.baseline_size else ""
    if report.against or report.card.foreign:
        how = f"{other.precision.upper()} on {other.device} ({other.backend})"
        return f"{baseline_name(report)}, {how}{size}"
    return f"PyTorch FP32 on {other.device}{size}"


def describe_candidate(candidate: Candidate, *, with_weights: bool = False) -> str:
    """Name a candidate by all that sets it apart from the others."""
    text = f"{candidate.backend} on {candidate.device}, {candidate.precision.upper()}"
    text += f", {format_size(candidate.size)}"
    if candidate.backend == "tensorrt" and candidate.file:
        text += ", mask in the graph" if candidate.mask == "graph" else ", mask in our kernel"
    return f"{candidate.weights}: {text}" if with_weights else text


def describe_gate(gate: Gate, result: Comparison) -> str:
    """List those of a gate's limits that this comparison can check."""
    parts = []
    if gate.min_agreement:
        parts.append(f"at least {gate.min_agreement:.2%} of pixels agree")
    if gate.max_class_loss is not None:
        parts.append(f"each class keeps {1 - gate.max_class_loss:.0%} of its pixels")
    if gate.max_logit_error is not None and result.logit_error is not None:
        parts.append(f"each class's logits are within {100 * gate.max_logit_error:.3g}%")
    if result.miou_drop is not None:
        drops = [("mIoU", gate.max_miou_drop), ("a class's IoU", gate.default_class_drop())]
        drops += gate.max_class_drops.items()
        if limits := [(name, limit) for name, limit in drops if limit < ANY_DROP]:
            (first, most), *others = limits
            named = "".join(f", {name} by {limit:g}" for name, limit in others)
            parts.append(f"{first} drops by at most {most:g}{named}")
        if gate.min_miou is not None:
            parts.append(f"mIoU is at least {gate.min_miou:g}")
    return "; ".join(parts) or NO_LIMITS


def verdict(report: Report) -> str:
    """Say how the engine did, or why it failed."""
    parts = [f"{report.agreement:.3%} of pixels agree"]
    if (error := report.comparison.logit_error) is not None:
        parts.append(f"logits are within {100 * error:.2g}%" if error >= 1e-4 else "logits match")
    if report.miou_drop is not None:
        parts.append(
            f"mIoU is {number(report.miou)}, a drop of {number(report.miou_drop, 3)}"
            f" ({format_interval(report.comparison)})"
        )
    if report.speed_up is not None:
        speed = f"{report.speed_up:.2f}x as fast as {describe_baseline(report)}"
        parts.append(f"{report.precision.upper()} runs {speed}")
    return f"{'; '.join(report.failures or parts)}."


def format_report(report: Report) -> str:
    """Return the table that `pidnet-bench` prints."""
    models = (report, report.baseline)
    rows: list[tuple[str, ...]] = [("", "engine", "baseline")]

    def row(label: str, value: Callable[[Measurements], str]) -> None:
        rows.append((label, *map(value, models)))

    row("backend", lambda model: model.backend)
    row("device", lambda model: model.device)
    row("precision", lambda model: model.precision.upper())
    if report.busy:
        rows.append(("machine", "BUSY", "BUSY"))
    row("latency p50, ms", lambda model: number(model.latency_ms.p50))
    for phase, label in PHASE_NAMES.items():
        rows.append((f"  {label}", *(number(model.phases_ms.get(phase)) for model in models)))
    row("latency p90, ms", lambda model: number(model.latency_ms.p90))
    row("latency p99, ms", lambda model: number(model.latency_ms.p99))
    row("timed calls", lambda model: str(model.latency_ms.calls))
    row("FPS", lambda model: number(model.fps, 1))
    rows.append(("FPS with stream()", number(report.stream_fps, 1), "-"))
    if report.network_fps is not None:
        rows.append(("FPS of the network alone", number(report.network_fps, 1), "-"))
    row("peak memory, MiB", lambda model: number(model.memory.host_mib, 0))
    if report.memory.gpu_mib is not None:
        row("GPU memory, MiB", lambda model: number(model.memory.gpu_mib, 0))
    if report.iou:
        row("mIoU, %", lambda model: number(model.miou))
        for name in report.iou:
            rows.append((f"  {name}", *(number((model.iou or {}).get(name)) for model in models)))
    width = max(len(cells[0]) for cells in rows)

    lines = [f"Engine:   {report.engine} ({report.card.describe()})"]
    if report.against:
        lines.append(f"Against:  {describe_baseline(report)}")
    lines += [
        f"Data:     {report.data}",
        f"Timed:    a {format_size(report.image_size)} image in host memory to its mask in host"
        f" memory, {report.threads} threads",
        f"Machine:  {report.machine.hardware()}",
        f"Versions: {report.machine.software()}",
        "",
        *(f"{label:<{width}}{ours:>13}{theirs:>13}" for label, ours, theirs in rows),
        "",
        *(f"Note: {note}." for note in report.notes),
        f"Gate: {describe_gate(report.gate, report.comparison)}.",
        f"{'PASS' if report.passed else 'FAIL'}: {verdict(report)}",
    ]
    return "\n".join(lines)
