"""The result of `pidnet-deploy` as text, and the phrases that its page uses too."""

import shlex

from msgspec.structs import replace

from pidnet_deploy.artifacts.card import format_size
from pidnet_deploy.core.files import printable, shell_path
from pidnet_deploy.evaluation.gate import Gate, format_interval
from pidnet_deploy.evaluation.results import (
    ACCURACY_NOISE,
    Candidate,
    CandidateFigures,
    CompressAdvice,
    DeployResult,
)
from pidnet_deploy.report import wording
from pidnet_deploy.report.wording import describe_candidate, number

_STATUS = {"inside": "inside the budget", "outside": "outside the budget"}
_WIDTHS = {"p50, ms": 15, "p99, ms": 10, "mIoU": 8, "Agreement": 11}
_LONG_TABLE = 16
_FAR_DROP, _FAR_AGREEMENT = 5, 0.9


def format_deploy(result: DeployResult, written: str) -> str:
    """Return what `pidnet-deploy` prints. `written` names the report's files."""
    head = headings(result)
    rows = [head, *(row(result, *pair) for pair in measured(result))]
    width = max(len(cells[0]) for cells in rows)
    lines = [f"{name + ':':<13}{text}" for name, text in setting(result).items()]
    lines += ["", "Measured on the selection images:"]
    for name, *cells, status in rows:
        figures = (f"{cell:>{_WIDTHS[k]}}" for k, cell in zip(head[1:-1], cells, strict=True))
        lines.append(f"{name:<{width}}{''.join(figures)}  {status}".rstrip())
    lines += [f"{title}: {note}" for title, note in unmeasured(result)]
    lines += ["", *(f"Note: {note}." for note in result.notes)]
    if notice := result.card.notice():
        lines.append(notice)
    if result.passed:
        lines.append(f"PASS, on the final images: {verdict(result)}")
    else:
        lines.append(f"FAIL: nothing fits the budget ({describe_budget(result)}).")
    lines += [f"WARNING: {warning}." for warning in warnings(result)]
    if result.reused:
        lines.append(
            f"Reused {result.reused} earlier files and measurements; --fresh repeats them."
        )
    kept = "; the folder's earlier results are unchanged" if result.kept_earlier else ""
    lines.append(f"Wrote {written}{kept}")
    if chosen := result.chosen:
        lines.append(f"Chosen: {chosen.file} ({name_of(result, chosen)})")
        lines += [*cpp_advice(chosen), f"\n{result.code}"]
    elif result.max_latency_ms is not None:
        lines += ["", *gap(result), *(["", result.compress.command] if result.compress else [])]
    return "\n".join(lines)


def loading_code(candidate: Candidate, threads: int | None) -> str:
    """Return the Python that loads a candidate."""
    options = candidate.options() | ({"threads": threads} if threads else {})
    arguments = ", ".join([repr(candidate.file), *(f"{k}={v!r}" for k, v in options.items())])
    return f"from pidnet_deploy import Segmenter\nsegmenter = Segmenter({arguments})"


def cpp_advice(candidate: Candidate) -> list[str]:
    """Say how C++ gets the measured speed, where opening the same file would not give it."""
    if candidate.backend != "native":
        return []
    file = shell_path(candidate.file)
    return [f"For the same speed in C or C++, open the file from: pidnet-build-engine --cpu {file}"]


def bench_options(label_limits: Gate | None, **values: object) -> str:
    """Write the options with which `pidnet-bench` makes the same check on another machine."""
    given = [*values.items()]
    if gate := label_limits:
        given += [("max_miou_drop", gate.max_miou_drop), ("min_miou", gate.min_miou)]
        given += [("max_class_drop", drop) for drop in class_drop_arguments(gate)]
    words = (f" --{k.replace('_', '-')} {shlex.quote(str(v))}" for k, v in given if v is not None)
    return printable("".join(words))


def class_drop_arguments(gate: Gate) -> list[str]:
    """Return the values of `--max-class-drop` that give this gate's limits."""
    every = [] if gate.max_class_drop is None else [str(gate.max_class_drop)]
    return every + [f"{name}={limit}" for name, limit in gate.max_class_drops.items()]


def name_of(result: DeployResult, candidate: Candidate) -> str:
    """Name a candidate, with its weights where the run trades accuracy for speed."""
    return describe_candidate(candidate, with_weights=result.trades_accuracy())


def setting(result: DeployResult) -> dict[str, str]:
    """Describe what was compared, on which images, and by what limits."""
    lines = {}
    for index, (name, card) in enumerate(result.weights.items(), 1):
        text = f"{card.title}, {len(card.classes)} classes, {card.weights.describe()}"
        if len(result.weights) == 1:
            lines["Weights"] = text
        else:
            suffix = name.removeprefix(card.weights.name)
            lines[f"Weights {index}"] = f"{text}{suffix} (SHA-256 {card.weights.sha256[:8]})"
    if result.trades_accuracy():
        lines["Accuracy"] = f"mIoU; drops and agreement are against {_baseline(result)}"
        if result.final.miou is None:
            lines["Accuracy"] = f"there are no labels, so it is agreement with {_baseline(result)}"
    elif result.final.against:
        lines["Against"] = result.final.against
    lines |= {**result.data, "Budget": describe_budget(result)}
    if result.max_latency_ms is not None:
        lines["Ties"] = (
            f"within {ACCURACY_NOISE:g} points of the most accurate, the lowest p50 wins"
        )
    return lines


def describe_budget(result: DeployResult) -> str:
    """List the limits."""
    accuracy = wording.describe_gate(result.budget, result.final.comparison)
    if not result.trades_accuracy():
        return accuracy
    parts = [] if accuracy == wording.NO_LIMITS else [accuracy]
    if result.max_latency_ms is not None:
        parts.insert(0, f"p50 and p99 are at most {result.max_latency_ms:g} ms")
    return "; ".join([*parts, "the engine matches its own weights"])


def verdict(result: DeployResult) -> str:
    """Say how the chosen engine did on the final images."""
    if not result.trades_accuracy():
        return wording.verdict(result.final)
    time = result.final.latency_ms
    speed = f"p50 is {time.p50:.2f} ms and p99 is {time.p99:.2f} ms, over {time.calls} calls"
    return f"{speed}{' (busy)' if time.busy else ''}; {_accuracy(result)}."


def warnings(result: DeployResult) -> list[str]:
    """Say what a reader must know before relying on the verdict of a trade-off."""
    found = []
    if result.passed and result.trades_accuracy() and (loss := _large_loss(result)):
        found.append(f"the choice is {loss}: {_accuracy(result)}")
    if result.busy and result.max_latency_ms is not None:
        doubt = "a more accurate engine may fit" if result.passed else "an engine may well fit"
        found.append(
            f"the machine was busy, so this verdict may be wrong: {doubt} when it is idle"
            + ("" if result.passed or not result.compress else ", or need a smaller speed-up")
        )
    return found


def gap(result: DeployResult) -> list[str]:
    """Say what would close the gap to the latency limit, in sentences that lead to the command."""
    if (advice := result.compress) is None:
        if result.card.foreign:
            return [
                "pidnet-compress needs a checkpoint. Export a smaller size or a lighter network."
            ]
        return ["No engine is inside the limits on accuracy, so pidnet-compress would not help."]
    notes = [*advice.notes, *_drop_already_spent(result, advice)]
    tail = advice.candidate.worst_p99()
    return [
        f"The engine to compress is {name_of(result, advice.candidate)}. Its p99 is {tail:.2f} ms;"
        f" on the final images, {_accuracy(result)}.",
        *(f"Note: {note}." for note in notes),
        "Run this, and then add its best.safetensors to --weights:",
    ]


def headings(result: DeployResult) -> list[str]:
    """Return the table's headings. The last column is the status."""
    tail = [] if result.max_latency_ms is None else ["p99, ms"]
    return ["Engine", "p50, ms", *tail, "mIoU", "Agreement", ""]


def measured(result: DeployResult) -> list[tuple[Candidate, CandidateFigures]]:
    """List the table's rows: the engines, fastest first, and then the baseline."""
    hidden = {*map(id, _hidden(result))}
    shown = (candidate for candidate in result.candidates if id(candidate) not in hidden)
    note = "" if result.trades_accuracy() else wording.baseline_name(result.final)
    baseline = replace(result.baseline, note=note)
    return [(c, c.figures) for c in (*shown, baseline) if c.figures]


def row(result: DeployResult, candidate: Candidate, figures: CandidateFigures) -> list[str]:
    """Return one row of the table."""
    status, time = _STATUS.get(candidate.status, candidate.status), figures.latency_ms
    if candidate.note:
        status += f": {candidate.note}"
    times = [number(time.p50) + (" (busy)" if time.busy else "")]
    if result.max_latency_ms is not None:
        times.append(number(time.p99))
    scores = number(figures.miou), f"{figures.agreement:.3%}"
    return [name_of(result, candidate), *times, *scores, status]


def unmeasured(result: DeployResult) -> list[tuple[str, str]]:
    """List what has no figures. Those that were skipped for the same reason share a line."""
    lines, skipped = [], dict[str, dict[str, None]]()
    for candidate in result.candidates:
        name, note = name_of(result, candidate), candidate.note
        if candidate.status == "not measured":
            lines.append((f"Built but not measured ({name}); on the target GPU, run", note))
        elif candidate.status == "outside" and not candidate.figures:
            lines.append((f"Failed ({name})", note))
        elif candidate.status == "skipped":
            kind = f"{candidate.backend} {candidate.precision.upper()}"
            if result.trades_accuracy() and _ran_elsewhere(result, candidate):
                kind += f" of {candidate.weights} at {format_size(candidate.size)}"
            skipped.setdefault(note, {})[kind] = None
    lines += [(f"Skipped {', '.join(names)}", note) for note, names in skipped.items()]
    if hidden := _hidden(result):
        reason = "too slow, and not the fastest of their weights and size; the JSON lists them"
        lines.append((f"Left out, {len(hidden)} of the engines", reason))
    sizes = dict[tuple[str, str], list[str]]()
    for each in result.skipped_sizes:
        sizes.setdefault((each.weights, each.reason), []).append(format_size(each.size))
    return lines + [(f"Not built, {w} at {', '.join(s)}", why) for (w, why), s in sizes.items()]


def _hidden(result: DeployResult) -> list[Candidate]:
    """Shorten a long table: of each weights and size, it needs only one engine that is too slow."""
    timed = [(c, c.figures.latency_ms) for c in result.candidates if c.figures]
    if (limit := result.max_latency_ms) is None or len(timed) <= _LONG_TABLE:
        return []
    fastest = {(c.weights, c.size): c for c, _ in reversed(timed)}
    return [
        c
        for c, time in timed
        if time.p99 > limit and not c.final_latency_ms and c is not fastest[c.weights, c.size]
    ]


def _ran_elsewhere(result: DeployResult, one: Candidate) -> bool:
    return any(other.figures and other.options() == one.options() for other in result.candidates)


def _baseline(result: DeployResult) -> str:
    return f"{result.baseline.weights} at {format_size(result.baseline.size)}"


def _accuracy(result: DeployResult) -> str:
    final = result.final
    if final.miou_drop is None:
        return f"{final.agreement:.3%} of pixels agree with {_baseline(result)}"
    return (
        f"mIoU is {number(final.miou)}, a drop of {number(final.miou_drop)} from the"
        f" {number(final.baseline.miou)} of {_baseline(result)}"
        f" ({format_interval(final.comparison)})"
    )


def _large_loss(result: DeployResult) -> str:
    final = result.final
    if final.miou is None or final.miou_drop is None:
        far, useless = final.agreement < _FAR_AGREEMENT, final.agreement < 0.5
    else:
        far, useless = final.miou_drop > _FAR_DROP, final.miou < final.miou_drop
    if useless:
        return "under half as accurate as the baseline, and probably useless"
    return "far less accurate than the baseline" if far else ""


def _drop_already_spent(result: DeployResult, advice: CompressAdvice) -> list[str]:
    ours, theirs = advice.candidate, result.baseline
    if (ours.weights, ours.size) == (theirs.weights, theirs.size):
        return []
    return [f"pidnet-compress counts its loss at this size, and not from {_baseline(result)}"]
