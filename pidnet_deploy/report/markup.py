"""Building HTML and SVG, with every plain string escaped."""

import html
from collections.abc import Iterable, Sequence

from pidnet_deploy.core.files import printable

_VOID_ELEMENTS = {"img", "meta"}


class Markup(str):
    """A string that is HTML already."""


Child = str | None | Iterable["Child"]


def tag(name: str, /, *children: Child, **attributes: object) -> Markup:
    """Return an element. In an attribute's name, `_` stands for `-`, and is dropped at the end."""
    start = name + "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_joined(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    if name in _VOID_ELEMENTS:
        return Markup(f"<{start}>")
    return Markup(f"<{start}>{_joined(children)}</{name}>")


def section(title: str, *children: Child) -> Markup:
    """Return one part of a page."""
    return tag("section", tag("h2", title), children)


def table(head: Sequence[str], rows: Iterable[Sequence[Child]], kind: str | None = None) -> Markup:
    """Return a table. Each cell carries its heading, which a phone shows beside the value."""
    lines = (
        tag("tr", (tag("td", cell, data_label=name) for name, cell in zip(head, row, strict=True)))
        for row in rows
    )
    headings = tag("thead", tag("tr", (tag("th", name) for name in head)))
    return tag("table", headings, tag("tbody", lines), class_=kind)


def _joined(child: Child) -> str:
    if isinstance(child, str):
        return child if isinstance(child, Markup) else html.escape(printable(child))
    return "".join(map(_joined, child or ()))
