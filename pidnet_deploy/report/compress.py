"""The result of `pidnet-compress`, as text and as a page."""

from collections.abc import Callable

from pidnet_deploy.artifacts.card import format_size
from pidnet_deploy.evaluation.compression_results import CompressResult, Footprint, Trial
from pidnet_deploy.evaluation.gate import format_interval
from pidnet_deploy.report import page, wording
from pidnet_deploy.report.charts import Point, stacked_bar
from pidnet_deploy.report.markup import Child, Markup, section, table, tag
from pidnet_deploy.report.summaries import counted
from pidnet_deploy.report.wording import number

_HEADINGS = ("Network", "p50, ms", "Speed-up", "GMAC", "mIoU", "Agreement", "")
_SMALL_CLASSES = (
    "The default limits allow every class a few pixels more, so a tiny one cannot fail."
)
_METHOD = (
    "Channels and residual blocks are removed in rounds, by their Fisher information for the time"
    " that they take. The network then learns the original's logits again. Each pruned network is"
    " timed in turns with the original, from an image in host memory to its mask. Its accuracy is"
    " compared with {} on images that it did not train on."
)


def describe_trial(trial: Trial) -> str:
    """Say how fast and how accurate a pruned network is."""
    when = "After recovery" if trial.recovered else "Before recovery"
    return f"{when}: {_speed(trial)}; {_accuracy(trial)}"


def format_compress(result: CompressResult) -> str:
    """Return what `pidnet-compress` prints."""
    rows = _setting(result) | {
        "Network": f"{_size(result.original)} before; {_size(result.best.footprint)} after",
        "Speed": _speed(result.best),
        "Accuracy": _accuracy(result.best),
    }
    lines = [f"{name + ':':<12}{text}" for name, text in rows.items()]
    lines += ["", *(f"Note: {note}." for note in result.notes)]
    if notice := result.card.notice():
        lines.append(notice)
    if result.passed:
        lines.append(f"PASS: {result.speedup:.2f}x as fast, inside the budget.")
    else:
        lines.append(f"FAIL: {'; '.join(result.failures)}.")
    lines.append(f"Wrote {result.file}, with report.html and results.json beside it")
    return "\n".join(lines)


def compress_page(result: CompressResult, failures: Callable[[Trial], list[str]]) -> bytes:
    """Return report.html. `failures` describes what a trial misses."""
    best, comparison = result.best, result.best.comparison
    inside = "inside the budget" if result.passed else "and misses what was asked"
    headline = f"{result.file} is {result.speedup:.2f}x as fast, {inside}"
    before, after = result.original, best.footprint
    figures = {
        f"{_how(best)}; it was {best.original_ms.p50:.2f} ms": f"{best.latency_ms.p50:.2f} ms",
        f"GMAC; it was {before.multiply_adds / 1e9:.3g}": f"{after.multiply_adds / 1e9:.3g}",
        f"mIoU; {_baseline(result)} has {number(comparison.baseline_miou)}": (
            None if comparison.miou is None else number(comparison.miou)
        ),
        f"of pixels agree with {_baseline(result)}": f"{comparison.agreement:.2%}",
    }
    missed = tag("p", f"{'; '.join(result.failures).capitalize()}.") if result.failures else None
    machine, threads = result.machine, counted(best.threads, "thread")
    facts = _setting(result) | {
        "Training": f"{result.minutes:.1f} minutes, {result.images_seen:,} crops",
        "Machine": f"{machine.hardware()}, {machine.system}; {threads} used",
        "Versions": machine.software(),
        "Pruning": _METHOD.format(result.against or "the original in FP32"),
    }
    sections = [
        _trials(result, failures),
        page.classes(comparison, result.card, "Pruned"),
        tag("p", _SMALL_CLASSES, class_="aside"),
        _widths(before, after),
        section("Machine, versions and method", page.facts(facts)),
    ]
    opening = [missed, page.figure_tiles(figures), page.notes(result.notes)]
    return page.document(result.card, result.passed, headline, opening, sections)


def _trials(result: CompressResult, failures: Callable[[Trial], list[str]]) -> Markup:
    best, baseline_miou = result.best, result.best.comparison.baseline_miou
    points, rows = [], list[list[Child]]()
    if result.against is None:
        time, gmac = best.original_ms.p50, f"{result.original.multiply_adds / 1e9:.3g}"
        points.append(Point("original", "original", time, baseline_miou, 1.0, "baseline"))
        rows.append(["Original", number(time), "1.00x", gmac, number(baseline_miou), "100.00%", ""])
    for index, trial in enumerate(result.trials, 1):
        scores, missed = trial.comparison, failures(trial)
        kind = "chosen" if trial == best and not missed else "outside" if missed else "inside"
        name = (
            f"{index}. {'Recovered' if trial.recovered else 'Pruned'}, minute {trial.minutes:.1f}"
        )
        time = trial.latency_ms.p50
        points.append(Point(str(index), name, time, scores.miou, scores.agreement, kind))
        cells = [
            number(time),
            f"{trial.speedup:.2f}x",
            f"{trial.footprint.multiply_adds / 1e9:.3g}",
        ]
        cells += [number(scores.miou), f"{scores.agreement:.2%}"]
        status = "; ".join(["kept", *missed] if trial == best else missed)
        rows.append([tag("b" if trial == best else "span", name), *cells, status])
    key = "Green and blue meet what was asked, and red misses it. The row in bold was kept."
    below = tag("p", key, class_="aside"), table(_HEADINGS, rows, "engines")
    return page.trade_off(points, baseline_miou, result.budget, below)


def _widths(before: Footprint, after: Footprint) -> Markup:
    widest, rows = max(before.widths.values()), list[list[Child]]()
    for path, width in before.widths.items():
        kept = after.widths.get(path, 0)
        bar = stacked_bar({"chosen": kept, "baseline": width - kept}, widest)
        rows.append([path.removesuffix(".conv"), bar, str(width), str(kept or "removed")])
    key = tag("p", "Output channels of each conv. Green is kept.", class_="aside")
    head = ["Layer", "", "Before", "After"]
    return section("Each layer's width", key, table(head, rows, "classes"))


def _setting(result: CompressResult) -> dict[str, str]:
    budget = wording.describe_gate(result.budget, result.best.comparison)
    speedup = (
        f"{result.wanted_speedup:g}x"
        if result.wanted_speedup
        else "the most speed that the budget allows"
    )
    return {
        "Weights": f"{result.weights}, {len(result.card.classes)} classes",
        **({"Against": result.against} if result.against else {}),
        **result.data,
        "Asked for": f"{speedup}, at {format_size(result.size)}",
        "Budget": budget,
    }


def _baseline(result: CompressResult) -> str:
    return result.against or "the original"


def _how(trial: Trial) -> str:
    return f"{trial.backend} on {trial.device}, {trial.precision.upper()}"


def _speed(trial: Trial) -> str:
    times = f"{trial.original_ms.p50:.2f} ms to {trial.latency_ms.p50:.2f} ms"
    return f"{trial.speedup:.2f}x, from {times} (both {_how(trial)})"


def _accuracy(trial: Trial) -> str:
    scores = trial.comparison
    text = f"{scores.agreement:.2%} of pixels agree"
    if scores.miou is None:
        return text
    drop = f"a drop of {number(scores.miou_drop)} ({format_interval(scores)})"
    return f"mIoU {number(scores.miou)}, {drop}; {text}"


def _size(footprint: Footprint) -> str:
    return (
        f"{footprint.multiply_adds / 1e9:.3g} GMAC and {footprint.parameters / 1e6:.2f}M parameters"
    )
