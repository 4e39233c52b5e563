"""Users' lists of classes: one class a line, or a table with a header."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from pidnet_deploy.artifacts.card import Colour
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import read_text
from pidnet_deploy.core.limits import check_class_count

_COLUMNS = {
    "name": ("name", "class", "label", "classname", "labelname"),
    "id": ("id", "index", "classid", "pixelvalue"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
}
_SEP = r"[\s,;:]+"
_RGB = rf"(?P<r>\d{{1,3}}){_SEP}(?P<g>\d{{1,3}}){_SEP}(?P<b>\d{{1,3}})"
_ID, _NAME = rf"(?P<id>\d{{1,3}}){_SEP}", r"(?P<name>[^\t,;]+?)"
_LINE_PATTERNS = (  # every line of a file has the same one
    rf"{_RGB}{_SEP}{_NAME}",
    rf"{_ID}{_NAME}{_SEP}{_RGB}",
    rf"{_NAME}{_SEP}{_RGB}",
    rf"{_ID}{_NAME}",
    r"(?P<name>[^\t,;]+([,;][^\d\t,;]+)*)",  # "person, walking" is a name; "sky,1,2" is a mistake
)
_LONGEST_LINE = 500


class Row(NamedTuple):
    """One class."""

    name: str
    colour: Colour | None


def read_rows(path: Path) -> list[Row]:
    """Return a file's classes, in id order."""
    lines = [line for line in read_text(path).splitlines() if line.strip(' \t\xa0,;"')]
    lines = [line for line in lines if not line.startswith("#")]
    check_class_count(max(len(lines) - 1, bool(lines)), str(path))
    if max(map(len, lines)) > _LONGEST_LINE:
        raise PidnetError(f"{path} has a line of more than {_LONGEST_LINE} characters")
    records = _parse_table(lines) or _parse_lines(lines, path)
    if "id" in records[0]:
        ids = [_number(record, "id", path) for record in records]
        if sorted(ids) != list(range(len(ids))):
            raise PidnetError(f"the ids in {path} must run from 0 to {len(ids) - 1}, as masks do")
        records = [records[ids.index(index)] for index in range(len(ids))]
    rows = []
    for record in records:
        if not (name := record["name"].strip()):
            raise PidnetError(f"{path} has a class with no name")
        colour = None
        if record.keys() & {*"rgb"}:
            colour = (
                _number(record, "r", path),
                _number(record, "g", path),
                _number(record, "b", path),
            )
        rows.append(Row(name, colour))
    return rows


def _parse_table(lines: list[str]) -> list[dict[str, str]]:
    """Read the lines as a table, if the first is a header that has a column of names."""
    header, *rows = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count))
    titles = [re.sub(r"[\W_]", "", title.lower()) for title in header]
    places = {
        column: titles.index(found[0])
        for column, spellings in _COLUMNS.items()
        if (found := [spelling for spelling in spellings if spelling in titles])
    }
    # A lone "label" may well be a class, and so may one with numbers beside it.
    if "name" not in places or titles == ["label"] or any(map(str.isdigit, titles)):
        return []
    return [{key: "".join(row[n : n + 1]) for key, n in places.items()} for row in rows]


def _parse_lines(lines: list[str], path: Path) -> list[dict[str, str]]:
    bare = [line.replace('"', "").strip(" \t\xa0,;") for line in lines]
    fitting = [[m for line in bare if (m := re.fullmatch(each, line))] for each in _LINE_PATTERNS]
    matches = max(fitting, key=len)
    if odd := [line for line in bare if line not in {match[0] for match in matches}]:
        raise PidnetError(
            f"{path} has the line {odd[0]!r}; write every line alike, as name or name,r,g,b"
        )
    return [match.groupdict() for match in matches]


def _number(record: dict[str, str], column: str, path: Path) -> int:
    text = record.get(column, "").strip()
    if (
        not re.fullmatch(r"[0-9]{1,3}([.,]0*)?", text)
        or (value := int(re.split("[.,]", text)[0])) > 255
    ):
        raise PidnetError(
            f"in {path}, {column} of {record['name']!r} is {text!r}, not a number from 0 to 255"
        )
    return value
