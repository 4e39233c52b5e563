"""The bench's self-contained HTML page, and the sections that the other pages share with it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pidnet_deploy.artifacts.card import Card, format_size
from pidnet_deploy.evaluation.comparison import Comparison
from pidnet_deploy.evaluation.gate import Gate, format_interval
from pidnet_deploy.evaluation.results import Report
from pidnet_deploy.report import wording
from pidnet_deploy.report.charts import Point, scatter, stacked_bar
from pidnet_deploy.report.differences import Difference
from pidnet_deploy.report.markup import Child, Markup, section, table, tag
from pidnet_deploy.report.mistakes import mistake_sections
from pidnet_deploy.report.pictures import picture_row, swatch
from pidnet_deploy.report.summaries import counted
from pidnet_deploy.report.wording import PHASE_NAMES, number

_STYLE = Path(__file__).with_suffix(".css")
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_METHOD = (
    "Latency is from a decoded image in host memory to its mask in host memory. The engine and the"
    " baseline take turns over five rounds, each after a warm-up. The baseline is {}, with the"
    " same fast resize and mask kernels as the engine. Phases are timed in separate calls. mIoU"
    " comes from one confusion matrix over all the images, without void pixels, and is the mean"
    " over the classes that the labels hold."
)


def bench_page(report: Report, worst: Sequence[Difference], *more: Child) -> bytes:
    """Return the page of `pidnet-bench --report`."""
    other, name = report.baseline, wording.baseline_name(report)
    kind = "chosen" if report.passed else "outside"
    points = [
        Point("engine", "engine", report.latency_ms.p50, report.miou, report.agreement, kind),
        Point(name, name, other.latency_ms.p50, other.miou, 1.0, "baseline"),
    ]
    headline = f"{report.engine} is {'inside' if report.passed else 'outside'} its gate"
    opening = [tag("p", wording.verdict(report)), tiles(report), notes(report.notes)]
    sections = [trade_off(points, report.baseline.miou, report.gate), *details(report, worst)]
    return document(report.card, report.passed, headline, opening, [*sections, *more])


def document(card: Card, passed: bool, headline: str, opening: Child, sections: Child) -> bytes:
    """Return a page that opens with its verdict."""
    word = "PASS" if passed else "FAIL"
    title = tag("h1", tag("span", word), " ", headline)
    notice = card.notice()
    header = tag("header", title, opening, notice and tag("p", notice, class_="aside"), class_=word)
    return html_page(headline, [header, sections])


def html_page(title: str, body: Child, generator: str | None = None) -> bytes:
    """Return a page that needs no other file, and runs no script."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        generator and tag("meta", name="generator", content=generator),
        tag("title", title),
        tag("style", Markup(_STYLE.read_text())),
    )
    return f"<!doctype html>\n{tag('html', head, tag('body', body), lang='en')}\n".encode()


def facts(rows: Mapping[str, str | None]) -> Markup:
    """Return a definition list, without the rows that are empty."""
    return tag("dl", ((tag("dt", k), tag("dd", v)) for k, v in rows.items() if v))


def notes(texts: Sequence[str]) -> list[Markup]:
    """Return a paragraph for each note."""
    return [tag("p", f"Note: {text}.", class_="aside") for text in texts]


def tiles(report: Report) -> Markup:
    """Return the headline figures. A timing on a busy machine is left out."""
    other, latency = wording.baseline_name(report), f"{report.latency_ms.p50:.2f} ms"
    drop = None if report.miou_drop is None else number(report.miou_drop)
    speed_up = report.speed_up and f"{report.speed_up:.1f}x"
    figures = {
        f"{report.backend} on {report.device}, {report.precision.upper()},"
        f" {format_size(report.image_size)} image": "busy" if report.busy else latency,
        f"as fast as {wording.describe_baseline(report)}": speed_up,
        f"mIoU; {other} has {number(report.baseline.miou)}": report.iou and number(report.miou),
        f"mIoU drop; {format_interval(report.comparison)}": drop,
        f"of pixels agree with {other}": f"{report.agreement:.3%}",
    }
    return figure_tiles(figures)


def figure_tiles(figures: Mapping[str, object]) -> Markup:
    """Show each figure over its label. Those that are missing are left out."""
    shown = (tag("div", tag("b", str(value)), label) for label, value in figures.items() if value)
    return tag("div", shown, class_="tiles")


def trade_off(
    points: Sequence[Point],
    miou: float | None,
    gate: Gate,
    *more: Child,
    max_latency: float | None = None,
) -> Markup:
    """Plot engines. `miou` is the baseline's; without one, agreement takes its place."""
    if miou is None:
        least = 100 * gate.min_agreement or None
        chart = scatter(points, least, "pixels that agree, %", max_latency)
        return section("Latency against agreement", tag("p", "mIoU needs labels."), chart, more)
    floor = miou - gate.max_miou_drop
    chart = scatter(points, floor if floor > 0 else None, "mIoU, %", max_latency)
    return section("Latency against mIoU", chart, more)


def details(report: Report, worst: Sequence[Difference], *method: Child) -> list[Markup]:
    """Return the sections on one engine."""
    machine, threads = report.machine, counted(report.threads, "thread")
    original = "the unfused network in PyTorch FP32"
    if report.card.foreign:
        original = "the original file on ONNX Runtime"
    setting = {
        "Engine": f"{report.engine} ({report.card.describe()})",
        "Scored on": f"{report.data} (SHA-256 {report.data_sha256[:12]})",
        "Gate": wording.describe_gate(report.gate, report.comparison),
        "Machine": f"{machine.hardware()}, {machine.system}; {threads} used",
        "Versions": machine.software(),
        "Method": _METHOD.format(report.against or original),
    }
    closing = section("Machine, versions and method", method, facts(setting))
    pictures = _differences([x for x in worst if not x.from_labels], wording.baseline_name(report))
    sections = [_phases(report), classes(report.comparison, report.card, "Engine")]
    if report.mistakes:
        sections += mistake_sections(
            report.mistakes, report.card, [x for x in worst if x.from_labels]
        )
    return [*sections, pictures, closing]


def _phases(report: Report) -> Markup:
    models = {"Engine": report, wording.baseline_name(report): report.baseline}
    whole = max(sum(model.phases_ms.values()) for model in models.values()) or 1
    bars = ((tag("div", name), stacked_bar(m.phases_ms, whole)) for name, m in models.items())
    rows: list[list[Child]] = [
        [(tag("i", class_=phase), name), *(number(m.phases_ms.get(phase)) for m in models.values())]
        for phase, name in PHASE_NAMES.items()
    ]
    for name in ("p50", "p90", "p99"):
        times = (number(getattr(model.latency_ms, name)) for model in models.values())
        rows.append([f"whole call, {name}", *times])
    return section("Where the time goes", bars, table(["ms", *models], rows, "narrow"))


def classes(comparison: Comparison, card: Card, model: str) -> Markup:
    """Show each class's IoU, or with no labels how closely it follows the baseline."""
    rows: list[list[Child]] = []
    pairs = zip(comparison.classes.items(), card.palette, strict=True)
    for (name, stats), colour in pairs:
        label = swatch(name, colour)
        if comparison.miou is not None:
            ours, theirs = stats.iou, stats.baseline_iou
            change = "-"
            if ours is not None and theirs is not None:
                change = f"{round(ours - theirs, 2) + 0:+.2f}"
            shares = {"chosen": ours, "baseline": theirs}
            cells = [number(ours), number(theirs), change]
        else:
            total = stats.baseline_pixels
            kept = 100 - 100 * stats.lost_pixels / total if total else None
            shares = {"chosen": kept}
            cells = [number(kept)]
            if stats.logit_error is not None:
                cells.append(number(100 * stats.logit_error))
        rows.append([label, (stacked_bar({k: v or 0}, 100) for k, v in shares.items()), *cells])
    title, head = "IoU of each class", [model, "Baseline", "Change"]
    if comparison.miou is None:
        title, head = "Each class against the baseline", ["Pixels kept, %"]
        if comparison.logit_error is not None:
            head.append("Logit error, %")
    bars = f"Green is the {model.lower()}, and grey the baseline."
    key = tag("p", bars, class_="aside")
    shown = table(["Class", "", *head], rows, "classes")
    return section(title, shown, None if comparison.miou is None else key)


def _differences(worst: Sequence[Difference], other: str) -> Markup:
    shown = []
    for image in [image for image in worst if image.share] or worst[:1]:
        share = f"{100 * image.share:.2g}% of pixels differ" if image.share else "no pixel differs"
        pictures = {
            "Engine": image.engine,
            other: image.expected,
            "Difference, in red": image.difference,
        }
        shown.append(picture_row(f"{image.name}: {share}", pictures))
    return section("Where the engine differs most", shown)
