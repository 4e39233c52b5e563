"""The page of `pidnet-deploy`."""

from collections.abc import Sequence

from pidnet_deploy.evaluation.results import TAIL_CALLS, DeployResult
from pidnet_deploy.report import deploy, page, wording
from pidnet_deploy.report.charts import Point
from pidnet_deploy.report.differences import Difference
from pidnet_deploy.report.markup import Child, Markup, table, tag

_METHOD = (
    "Each engine is scored and timed alone on the selection images, against the baseline at the"
    " size that scores best. The {} inside the budget is then measured beside the baseline on"
    " the final images. If it misses the budget there, it is marked so and the next is taken."
)
_FIDELITY = (
    " On both sets of images, an engine's masks and logits must also match those of its own weights"
    " in PyTorch at the same size, within INT8's limits."
)
_TAIL = (
    f" An engine that may fit the latency limit is timed over at least {TAIL_CALLS} calls, and the"
    " chosen one is timed so again, alone, on the final images."
)


def deploy_page(result: DeployResult, worst: Sequence[Difference]) -> bytes:
    """Return report.html."""
    limited = result.max_latency_ms is not None
    aim = "most accurate" if limited else "fastest"
    headline, opening = _success(result, aim) if result.chosen else _failure(result)
    warnings = (tag("p", f"Warning: {text}.", class_="warning") for text in deploy.warnings(result))
    method = _METHOD.format(aim) + (_FIDELITY if result.trades_accuracy() else "")
    facts = page.facts({**deploy.setting(result), "Choosing": method + (_TAIL if limited else "")})
    opening, notes = [warnings, opening], page.notes(result.notes)
    sections: list[Child] = [_candidates_section(result), page.details(result.final, worst, facts)]
    if limited:  # the warnings are on top, and the chart is what the reader came for
        sections.insert(1, notes)
    else:
        opening.append(notes)
    return page.document(result.card, result.passed, headline, opening, sections)


def _success(result: DeployResult, aim: str) -> tuple[str, list[Child]]:
    chosen, final = result.chosen, result.final
    assert chosen is not None
    headline = f"Run {final.engine} on {chosen.backend}, as {chosen.precision.upper()}"
    busy = any(candidate.timed_busy() for candidate in result.candidates)
    rank = "inside the budget" if busy else f"the {aim} engine inside the budget"
    text = f"It is {rank} ({deploy.describe_budget(result)}). On the final images:"
    if result.trades_accuracy():
        text = f"It runs {chosen.weights}. {text} {deploy.verdict(result)}"
    advice = [tag("p", line) for line in deploy.cpp_advice(chosen)]
    return headline, [tag("p", text), page.tiles(final), tag("pre", result.code), *advice]


def _failure(result: DeployResult) -> tuple[str, list[Child]]:
    which = "the engine to compress" if result.compress else "the most accurate engine"
    closest = f"The sections after the first are on {which}, {result.final.engine}."
    opening: list[Child] = [tag("p", f"The budget is: {deploy.describe_budget(result)}. {closest}")]
    if result.max_latency_ms is None:
        return "Nothing fits the budget", opening
    opening += [tag("p", sentence) for sentence in deploy.gap(result)]
    if result.compress:
        shortened = "This page leaves out the paths' folders; the run printed the whole command."
        opening += [tag("pre", result.compress.command), tag("p", shortened, class_="aside")]
    return f"Nothing fits the budget of {result.max_latency_ms:g} ms", opening


def _candidates_section(result: DeployResult) -> Markup:
    points, rows, limit = [], [], result.max_latency_ms
    for index, (candidate, figures) in enumerate(deploy.measured(result), 1):
        name, *cells = deploy.row(result, candidate, figures)
        position = figures.latency_ms.p50, figures.miou, figures.agreement
        tail = None if limit is None else figures.latency_ms.p99
        points.append(Point(str(index), name, *position, candidate.status, tail))
        style = "b" if candidate.status == "chosen" else "span"
        rows.append([tag(style, f"{index}. {name}"), *cells])
    grey = "the baseline" if result.trades_accuracy() else wording.baseline_name(result.final)
    key = f"Green is chosen, blue is inside the budget, red is outside it and grey is {grey}."
    if limit is not None:
        key += (
            " Each dot is a median, and its whisker ends at p99, which must be left of the limit."
        )
    key += f" Measured on {result.data['Choice']}."
    if accuracy := deploy.setting(result).get("Accuracy"):
        key += f" Accuracy: {accuracy}."
    others = (
        tag("li", f"{title}: ", tag("span", note, class_="aside"))
        for title, note in deploy.unmeasured(result)
    )
    engines = table(deploy.headings(result), rows, "engines")
    below = tag("p", key, class_="aside"), engines, tag("ul", others)
    assert result.baseline.figures is not None
    miou = result.baseline.figures.miou
    return page.trade_off(points, miou, result.budget, below, max_latency=limit)
