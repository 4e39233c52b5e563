"""The result of `pidnet-deploy`, as text and as a page."""

import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from pidnet_deploy.core.files import printable
from pidnet_deploy.evaluation.gate import Gate
from pidnet_deploy.evaluation.results import Candidate, CandidateFigures, DeployResult
from pidnet_deploy.report import page, wording
from pidnet_deploy.report.charts import Point
from pidnet_deploy.report.differences import Difference
from pidnet_deploy.report.markup import Markup, table, tag
from pidnet_deploy.report.wording import describe_candidate, number

_HEADINGS = ("Engine", "p50, ms", "mIoU", "Agreement", "")
_STATUS = {"inside": "inside the budget", "outside": "outside the budget"}
_METHOD = (
    "Each engine is scored and timed alone on the selection images, against the baseline at the"
    " size that scores best. The fastest inside the budget is then measured beside the baseline on"
    " the final images. If it misses the budget there, it is marked so and the next is taken."
)


def format_deploy(result: DeployResult, written: str) -> str:
    """Return what `pidnet-deploy` prints. `written` names the report's files."""
    rows = [_HEADINGS, *(_row(*pair) for pair in _measured(result))]
    width = max(len(row[0]) for row in rows)
    lines = [f"{name + ':':<13}{text}" for name, text in _setting(result).items()]
    lines += ["", "Measured on the selection images:"]
    lines += [f"{a:<{width}}{b:>15}{c:>8}{d:>11}  {e}".rstrip() for a, b, c, d, e in rows]
    lines += [f"{title}: {note}" for title, note in _unmeasured(result)]
    lines += ["", *(f"Note: {note}." for note in result.notes)]
    if notice := result.card.notice():
        lines.append(notice)
    if result.passed:
        lines.append(f"PASS, on the final images: {wording.verdict(result.final)}")
    else:
        lines.append(f"FAIL: nothing fits the budget ({_budget(result)}).")
    if result.reused:
        lines.append(
            f"Reused {result.reused} earlier files and measurements; --fresh repeats them."
        )
    lines.append(f"Wrote {written}")
    if chosen := result.chosen:
        lines.append(f"Chosen: {chosen.file} ({describe_candidate(chosen)})\n\n{result.code}")
    return "\n".join(lines)


def deploy_page(result: DeployResult, worst: Sequence[Difference]) -> bytes:
    """Return report.html."""
    chosen, final = result.chosen, result.final
    if chosen:
        headline = f"Run {final.engine} on {chosen.backend}, as {chosen.precision.upper()}"
        busy = any(c.figures and c.figures.latency_ms.busy for c in result.candidates)
        rank = "inside the budget" if busy else "the fastest engine inside the budget"
        text = f"It is {rank} ({_budget(result)}). On the final images:"
        opening = [tag("p", text), page.tiles(final), tag("pre", result.code)]
    else:
        headline = "Nothing fits the budget"
        closest = f"The sections after the first are on the most accurate engine, {final.engine}."
        opening = [tag("p", f"The budget is: {_budget(result)}. {closest}")]
    opening += page.notes(result.notes)
    method = page.facts({**_setting(result), "Choosing": _METHOD})
    sections = [_candidates_section(result), page.details(final, worst, method)]
    return page.document(result.card, result.passed, headline, opening, sections)


def loading_code(candidate: Candidate, threads: int | None) -> str:
    """Return the Python that loads a candidate."""
    options = candidate.options() | ({"threads": threads} if threads else {})
    arguments = ", ".join([repr(candidate.file), *(f"{k}={v!r}" for k, v in options.items())])
    return f"from pidnet_deploy import Segmenter\nsegmenter = Segmenter({arguments})"


def bench_options(label_limits: Gate | None, **values: object) -> str:
    """Write the options with which `pidnet-bench` makes the same check on another machine."""
    given = [*values.items()]
    if gate := label_limits:
        given += [("max_miou_drop", gate.max_miou_drop), ("min_miou", gate.min_miou)]
        drops = [gate.max_class_drop, *(f"{k}={v}" for k, v in gate.max_class_drops.items())]
        given += [("max_class_drop", drop) for drop in drops]
    words = (f" --{k.replace('_', '-')} {shlex.quote(str(v))}" for k, v in given if v is not None)
    return printable("".join(words))


def _candidates_section(result: DeployResult) -> Markup:
    points, rows = [], []
    for index, (candidate, figures) in enumerate(_measured(result), 1):
        name, *cells = _row(candidate, figures)
        position = figures.latency_ms.p50, figures.miou, figures.agreement
        points.append(Point(str(index), name, *position, candidate.status))
        style = "b" if candidate.status == "chosen" else "span"
        rows.append([tag(style, f"{index}. {name}"), *cells])
    key = (
        "Green is chosen, blue is inside the budget, red is outside it and grey is"
        f" {wording.baseline_name(result.final)}. Measured on {result.data['Choice']}."
    )
    others = (
        tag("li", f"{title}: ", tag("span", note, class_="aside"))
        for title, note in _unmeasured(result)
    )
    below = tag("p", key, class_="aside"), table(_HEADINGS, rows, "engines"), tag("ul", others)
    assert result.baseline.figures is not None
    return page.trade_off(points, result.baseline.figures.miou, result.budget, below)


def _setting(result: DeployResult) -> dict[str, str]:
    card = result.card
    weights = f"{card.title}, {len(card.classes)} classes, {card.weights.describe()}"
    against = {"Against": result.final.against} if result.final.against else {}
    return {"Weights": weights, **against, **result.data, "Budget": _budget(result)}


def _budget(result: DeployResult) -> str:
    return wording.describe_gate(result.budget, result.final.comparison)


def _measured(result: DeployResult) -> list[tuple[Candidate, CandidateFigures]]:
    baseline = replace(result.baseline, note=wording.baseline_name(result.final))
    return [(c, c.figures) for c in (*result.candidates, baseline) if c.figures]


def _row(candidate: Candidate, figures: CandidateFigures) -> tuple[str, str, str, str, str]:
    status = _STATUS.get(candidate.status, candidate.status)
    if candidate.note:
        status += f": {candidate.note}"
    latency = number(figures.latency_ms.p50) + (" (busy)" if figures.latency_ms.busy else "")
    cells = latency, number(figures.miou), f"{figures.agreement:.3%}"
    return describe_candidate(candidate), *cells, status


def _unmeasured(result: DeployResult) -> list[tuple[str, str]]:
    """List the candidates that have no figures. Those skipped for the same reason share a line."""
    lines, skipped = [], dict[str, dict[str, None]]()
    for candidate in result.candidates:
        name, note = describe_candidate(candidate), candidate.note
        if candidate.status == "not measured":
            lines.append((f"Built but not measured ({name}); on the target GPU, run", note))
        elif candidate.status == "outside" and not candidate.figures:
            lines.append((f"Failed ({name})", note))
        elif candidate.status == "skipped":
            names = skipped.setdefault(note, {})
            names[f"{candidate.backend} {candidate.precision.upper()}"] = None
    return lines + [(f"Skipped {', '.join(names)}", note) for note, names in skipped.items()]
