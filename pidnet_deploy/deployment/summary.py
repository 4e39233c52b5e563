"""An outcome for people: as text, and as the report's page."""

from collections.abc import Sequence

from msgspec.structs import replace

from pidnet_deploy.deployment.results import Candidate, Outcome
from pidnet_deploy.evaluation.gallery import Difference
from pidnet_deploy.report import page
from pidnet_deploy.report.charts import Point
from pidnet_deploy.report.markup import table, tag
from pidnet_deploy.report.table import number, verdict

_HEAD = ("Engine", "p50, ms", "mIoU", "Agreement", "")
_STATUS = {"inside": "inside the budget", "outside": "outside the budget"}
_CHOICE = (
    "Each engine is scored and timed alone on the images for choosing, against the baseline at the"
    " size that scores best. The fastest inside the budget is then measured beside the baseline on"
    " the final images. If it misses the budget there, it is marked so and the next is taken."
)


def format_outcome(outcome: Outcome) -> str:
    """Return what `pidnet-deploy` prints, up to the files that it wrote."""
    rows = [_HEAD, *map(_row, _measured(outcome))]
    width = max(len(row[0]) for row in rows)
    lines = [f"{role + ':':<13}{text}" for role, text in _setting(outcome).items()]
    lines += ["", "Measured on the images for choosing:"]
    lines += [f"{a:<{width}}{b:>15}{c:>8}{d:>11}  {e}".rstrip() for a, b, c, d, e in rows]
    lines += [f"{title}: {note}" for title, note in _others(outcome)]
    lines += [
        "",
        *(f"Note: {note}." for note in outcome.notes),
        *filter(None, [outcome.card.notice()]),
    ]
    if outcome.passed:
        lines.append(f"PASS, on the final images: {verdict(outcome.final)}")
    else:
        lines.append(f"FAIL: nothing fits the budget ({_budget(outcome)}).")
    return "\n".join(lines)


def deploy_page(outcome: Outcome, worst: Sequence[Difference]) -> bytes:
    """Return report.html."""
    chosen, final, measured = outcome.chosen, outcome.final, _measured(outcome)
    if chosen:
        headline = f"Run {final.engine} on {chosen.backend}, as {chosen.precision.upper()}"
        busy = any(c.figures and c.figures.latency_ms.busy for c in outcome.candidates)
        rank = "inside the budget" if busy else "the fastest engine inside the budget"
        text = f"It is {rank} ({_budget(outcome)}). On the final images:"
        opening = [tag("p", text), page.tiles(final), tag("pre", outcome.code)]
    else:
        headline = "Nothing fits the budget"
        nearest = f" The sections after the first are on the nearest, {final.engine}."
        opening = [tag("p", f"The budget is: {_budget(outcome)}.{nearest}")]

    opening += page.notes(outcome.notes)

    points, rows = [], []
    for index, candidate in enumerate(measured, 1):
        figures = candidate.figures
        assert figures is not None
        score = 100 * figures.agreement if figures.miou is None else figures.miou
        points.append(
            Point(str(index), candidate.describe(), figures.latency_ms.p50, score, candidate.status)
        )
        name, *cells = _row(candidate)
        rows.append(
            [tag("b" if candidate.status == "chosen" else "span", f"{index}. {name}"), *cells]
        )
    assert outcome.baseline.figures is not None
    trade_off = page.trade_off(
        points,
        outcome.baseline.figures.miou,
        outcome.budget,
        tag(
            "p",
            "Green is chosen, blue is inside the budget, red is outside it and grey is"
            f" {final.baseline_name}. Measured on {outcome.data['Choice']}.",
            class_="aside",
        ),
        table(_HEAD, rows, "engines"),
        tag(
            "ul",
            (
                tag("li", f"{title}: ", tag("span", note, class_="aside"))
                for title, note in _others(outcome)
            ),
        ),
    )
    method = page.facts({**_setting(outcome), "Choosing": _CHOICE})
    rest = page.details(final, worst, method)
    return page.document(outcome.card, outcome.passed, headline, opening, [trade_off, rest])


def _setting(outcome: Outcome) -> dict[str, str]:
    card = outcome.card
    weights = f"{card.title}, {len(card.classes)} classes, {card.weights.describe()}"
    against = {"Against": outcome.final.against} if outcome.final.against else {}
    return {"Weights": weights, **against, **outcome.data, "Budget": _budget(outcome)}


def _budget(outcome: Outcome) -> str:
    return outcome.budget.describe(outcome.final.comparison)


def _measured(outcome: Outcome) -> list[Candidate]:
    baseline = replace(outcome.baseline, note=outcome.final.baseline_name)
    return [c for c in (*outcome.candidates, baseline) if c.figures]


def _row(candidate: Candidate) -> tuple[str, str, str, str, str]:
    figures = candidate.figures
    assert figures is not None
    status = _STATUS.get(candidate.status, candidate.status)
    status += f": {candidate.note}" * bool(candidate.note)
    latency = number(figures.latency_ms.p50) + " (busy)" * figures.latency_ms.busy
    cells = latency, number(figures.miou), f"{figures.agreement:.3%}"
    return candidate.describe(), *cells, status


def _others(outcome: Outcome) -> list[tuple[str, str]]:
    """List what has no figures, with those that were skipped for one reason together."""
    lines, skipped = [], dict[str, dict[str, None]]()
    for candidate in outcome.candidates:
        if candidate.status == "not measured":
            title = f"Built but not measured ({candidate.describe()}); on the target GPU, run"
            lines.append((title, candidate.note))
        elif candidate.status == "outside" and not candidate.figures:
            lines.append((f"Failed ({candidate.describe()})", candidate.note))
        elif candidate.status == "skipped":
            names = skipped.setdefault(candidate.note, {})
            names[f"{candidate.backend} {candidate.precision.upper()}"] = None
    return lines + [(f"Skipped {', '.join(names)}", note) for note, names in skipped.items()]
