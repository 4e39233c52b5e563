"""The sections of a page that say where the model is wrong."""

from collections.abc import Sequence

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.evaluation.mistakes import Mistakes
from pidnet_deploy.report.differences import Difference
from pidnet_deploy.report.markup import Child, Markup, section, table, tag
from pidnet_deploy.report.pictures import legend, picture_row, swatch
from pidnet_deploy.report.wording import number

_MOST_IN_MATRIX = 32  # classes; the JSON has them all
_TERMS = (
    "Precision is the share of a class's predicted pixels that are right, and recall the share of"
    " its labelled pixels that are found. Boundary IoU counts only the pixels near its outlines,"
    " within 2% of the image's diagonal; its mean is {}."
)


def mistake_sections(mistakes: Mistakes, card: Card, worst: Sequence[Difference]) -> list[Markup]:
    """Return the scores of each class, the confusion matrix and the worst images."""
    names, rows = [*mistakes.classes], list[list[Child]]()
    for n, (name, scores) in enumerate(mistakes.classes.items()):
        counts = mistakes.confusion[n]
        most, other = max((count, k) for k, count in enumerate(counts) if k != n)
        taken_for = f"{names[other]} ({100 * most / sum(counts):.2g}%)" if most else "-"
        figures = (number(x) for x in (scores.precision, scores.recall, scores.boundary_iou))
        rows.append([swatch(name, card.palette[n]), *figures, taken_for])
    head = ["Class", "Precision", "Recall", "Boundary IoU", "Most often taken for"]
    terms = tag("p", _TERMS.format(number(mistakes.boundary_miou)), class_="aside")
    pictures = (
        picture_row(
            f"{image.name}: {100 * image.share:.3g}% of the labelled pixels are wrong",
            {"Labels": image.expected, "Engine": image.engine, "Wrong, in red": image.difference},
        )
        for image in worst
    )
    return [
        section("Where the model is wrong", table(head, rows, "stacked"), terms),
        section("Confusion matrix", _matrix(mistakes.confusion, names)),
        section("The worst images", legend(names, card.palette), pictures),
    ]


def _matrix(confusion: list[list[int]], names: list[str]) -> Child:
    text = "Each row is a labelled class, and shows what its pixels were predicted as, in percent."
    shown = [*range(len(names))]
    if len(names) > _MOST_IN_MATRIX:
        by_errors = sorted(shown, key=lambda n: confusion[n][n] - sum(confusion[n]))
        shown = sorted(by_errors[:_MOST_IN_MATRIX])
        text += f" These are the {_MOST_IN_MATRIX} classes with the most wrong pixels."

    def cell(row: int, column: int) -> Markup:
        share = confusion[row][column] / (sum(confusion[row]) or 1)
        colour = "21 128 61" if row == column else "220 38 38"
        return tag(
            "td",
            f"{100 * share:.0f}" if share >= 0.005 else "",
            style=f"background:rgb({colour}/{0.6 * share**0.5:.2f})",
            title=f"{names[row]} as {names[column]}: {confusion[row][column]:,} pixels",
        )

    head = tag("tr", tag("th"), (tag("th", tag("span", names[n]), scope="col") for n in shown))
    rows = (tag("tr", tag("th", names[r], scope="row"), (cell(r, c) for c in shown)) for r in shown)
    matrix = tag("table", tag("thead", head), tag("tbody", rows), class_="matrix")
    return tag("p", text, class_="aside"), tag("div", matrix, class_="scrolls")
