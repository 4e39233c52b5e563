"""What `pidnet-data` and training say about a data set, as text and as a page."""

from collections.abc import Iterator

from pidnet_deploy.data.dataset import evenly_spaced
from pidnet_deploy.data.labels import read_sample
from pidnet_deploy.data.summary import DataSummary, SplitSummary, Survey
from pidnet_deploy.report.markup import Child, section, table, tag
from pidnet_deploy.report.page import facts, html_page, notes
from pidnet_deploy.report.pictures import Thumbnail, legend, picture_row, swatch
from pidnet_deploy.report.summaries import counted

_MOST_NAMED = 8
_SPREAD_PICTURES, _MOST_PICTURES = 4, 12  # of a split


def format_data(summary: DataSummary, most_classes: int | None = None) -> str:
    """Return the summary as text, with a row for up to this many classes."""
    lines = [f"{summary.data}: {_headline(summary)}"]
    lines += [f"  {name}: {_describe(split)}" for name, split in summary.splits.items()]
    labelled = {name: split for name, split in summary.splits.items() if split.labelled}
    if labelled:
        rows = [["id", "class", *labelled]]
        for index, name in enumerate(summary.classes[:most_classes]):
            rows.append(
                [str(index), name, *(_share(s.classes[name].share) for s in labelled.values())]
            )
        if any(split.void_share for split in labelled.values()):
            rows.append(["", "(void)", *(_share(split.void_share) for split in labelled.values())])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            cells = (
                c.ljust(w) if n == 1 else c.rjust(w)
                for n, (c, w) in enumerate(zip(row, widths, strict=True))
            )
            lines.append(f"  {'  '.join(cells)}")
        if more := summary.classes[most_classes or len(summary.classes) :]:
            lines.append(f"  and {len(more)} more classes, which pidnet-data lists")
    return "\n".join([*lines, *(f"Note: {note}." for note in findings(summary))])


def findings(summary: DataSummary) -> list[str]:
    """List what a user should look at before training."""
    found = [*summary.notes]
    for name, split in summary.splits.items():
        if missing := split.missing_classes:
            more = f" and {len(missing) - _MOST_NAMED} more" if missing[_MOST_NAMED:] else ""
            found.append(f"{name} has no pixel of {', '.join(missing[:_MOST_NAMED])}{more}")
    if pairs := summary.duplicates:
        found.append(
            f"duplicates across splits, which inflate a score: {len(pairs)}, such as"
            f" {pairs[0][0]} and {pairs[0][1]}"
        )
    return found


def data_page(survey: Survey, summary: DataSummary) -> bytes:
    """Return the page of `pidnet-data --report`."""
    headline = f"{summary.data}: {_headline(summary)}"
    splits = {name: _describe(split) for name, split in summary.splits.items()}
    opening = tag("header", tag("h1", headline), facts(splits), notes(findings(summary)))
    labelled = {name: split for name, split in summary.splits.items() if split.labelled}
    rows: list[list[Child]] = [
        [swatch(name, colour), str(n), *(_amount(split, name) for split in labelled.values())]
        for n, (name, colour) in enumerate(zip(summary.classes, summary.palette, strict=True))
    ]
    if any(split.void_share for split in labelled.values()):
        rows.append(
            ["void, of all pixels", "-", *(_share(x.void_share) for x in labelled.values())]
        )
    sections: list[Child] = []
    if labelled:
        shares = tag("p", "Each class's share of the labelled pixels.", class_="aside")
        sections.append(
            section("Classes", shares, table(["Class", "Id", *labelled], rows, "stacked"))
        )
    if summary.duplicates:
        pairs = table(["Image", "Is also"], summary.duplicates[:100], "stacked")
        sections.append(section("Duplicates across splits", pairs))
    for index, (name, split) in enumerate(summary.splits.items()):
        key = legend(summary.classes, summary.palette) if split.labelled else None
        sections.append(section(f"Images of {name}", key, _pictures(survey, summary, index)))
    return html_page(headline, [opening, sections], "pidnet-data")


def _pictures(survey: Survey, summary: DataSummary, index: int) -> Iterator[Child]:
    """Show a few images from all over a split, and for its rarest classes the one with most."""
    split, stats = survey.splits[index], survey.stats[index]
    rarest = [int(stats.best_images[n]) for n in stats.pixels.argsort() if stats.pixels[n]]
    spread = evenly_spaced(range(len(split.samples)), _SPREAD_PICTURES)
    for number in sorted([*dict.fromkeys([*spread, *rarest])][:_MOST_PICTURES]):
        sample = split.samples[number]
        image, labels = read_sample(sample, survey.reader if split.labelled else None)
        pictures = {"Image": (picture := Thumbnail(image)).plain()}
        if labels is not None:
            pictures["Labels"] = picture.overlay(labels, summary.palette)
        yield picture_row(survey.relative(sample.image), pictures)


def _headline(summary: DataSummary) -> str:
    if not summary.classes:
        return summary.format_title
    return f"{summary.format_title}; {len(summary.classes)} classes, from {summary.classes_from}"


def _describe(split: SplitSummary) -> str:
    sizes = next(iter(split.sizes))
    if len(split.sizes) > 1:
        sizes = f"{len(split.sizes)} sizes, typically {'x'.join(map(str, split.usual_size))}"
    return (
        f"{counted(split.images, 'image')} of {sizes}{'' if split.labelled else ', with no labels'}"
    )


def _amount(split: SplitSummary, name: str) -> str:
    found = split.classes[name]
    return f"{_share(found.share)}, in {counted(found.images, 'image')}" if found.pixels else "none"


def _share(share: float) -> str:
    return "none" if not share else "<0.01%" if share < 1e-4 else f"{share:.2%}"
