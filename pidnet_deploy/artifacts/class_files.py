"""Users' lists of classes: one class a line, a table with a header, JSON or YAML."""

import csv
import re
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from pidnet_deploy.artifacts.card import Colour
from pidnet_deploy.core.documents import parse_json, parse_yaml
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import read_text
from pidnet_deploy.core.limits import MAX_MASK_VALUE, check_class_count

BACKGROUND = "background"
_COLUMNS = {
    "name": "name class label classname labelname category categoryname title".split(),
    "id": (
        "id index idx value classid labelid trainid categoryid classindex labelindex pixelvalue"
        " maskvalue labelvalue classvalue greyvalue grayvalue"
    ).split(),
    "r": ["r", "red"],
    "g": ["g", "green"],
    "b": ["b", "blue"],
    "colour": "color colour rgb colorrgb hex hexcolor colorhex".split(),
}
_HEADINGS = {"classes", "classnames", "labels", "labelnames", "names", "categories", "category"}
_LIST_KEYS = "names", "classes", "labels", "categories", "id2label", "label_map"
_PALETTE_KEYS = "palette", "colors", "colours", "segmentation_colors"
_ALWAYS_VOID = {"ignore", "ignorelabel"}  # such as labelme's __ignore__
_VOID_AT_255 = {"void", "unlabeled", "unlabelled", "ignored"}

_SEP = r"[\s,;:=]+"
_COLOUR = rf"(?P<colour>#[0-9a-fA-F]{{6}}|[(\[]?\d{{1,3}}(?:{_SEP}\d{{1,3}}){{2}}[)\]]?)"
_ID, _NAME = r"(?P<id>-?\d{1,5})", r"(?P<name>[^\t,;]+?(?:, [^\d\t,;]+?)*)"
_LINE_PATTERNS = (  # every line of a file has the same one
    rf"{_COLOUR}{_SEP}{_NAME}",
    rf"{_ID}{_SEP}{_NAME}{_SEP}{_COLOUR}",
    rf"{_NAME}\s*[\t,;:=]\s*{_ID}{_SEP}{_COLOUR}",
    rf"{_NAME}{_SEP}{_COLOUR}(?::[^:]*:[^:]*)?",  # CVAT adds a label's parts and actions
    rf"{_ID}(?:[.)] |\s+- |{_SEP})\s*{_NAME}",
    rf"{_NAME}\s*[\t,;:=]\s*{_ID}",
    r"(?P<name>[^\t,;]+([,;][^\d\t,;]+)*)",  # "person, walking" is a name; "sky,1,2" is a mistake
)
_COMMENT = re.compile(r"#(?!\d|[0-9a-fA-F]{6}\b)")  # "#1 grade" and "#ff0000 road" are classes
_YAML = r"(?m)^(names:\s*[\[{]|names:\s*\n\s|- )|\A\s*[\[{]\s*('|\d+:)"  # Python's own lists too
_TITLE = re.compile(r".*\b(classes|labels|names|categories)\W*", re.IGNORECASE)
_NO_NAME = re.compile(r"\||->|^\d+\s+\d+\s")  # on every line, the remains of another form
_LONGEST_LINE = 500
_Record = dict[str, str]  # by the keys of _COLUMNS


class Row(NamedTuple):
    """One class, and what stands for it in a mask, as far as that is stated."""

    name: str
    colour: Colour | None = None
    ids: tuple[int, ...] | None = None


class ClassTable(NamedTuple):
    """What a class file states. Either every row has ids, or none has."""

    source: str  # for messages
    rows: tuple[Row, ...]  # in the order of their ids
    void: tuple[Row, ...] = ()
    omitted: tuple[str, ...] = ()  # classes that annotations name, and a user's list does not

    @property
    def names(self) -> list[str]:
        """List the classes' names."""
        return [row.name for row in self.rows]

    @property
    def has_ids(self) -> bool:
        """Say whether the ids are stated. If not, they follow from the order."""
        return any(row.ids is not None for row in self.rows)


def read_table(path: Path) -> ClassTable:
    """Read a class file in any of its forms."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".json" or re.match(r'\s*[\[{]\s*["{]', text):
        return table_of(parse_json(text, path), path)
    if suffix in (".yaml", ".yml") or re.search(_YAML, text):
        return table_of(parse_yaml(text, path), path)
    lines = [line for line in _without_title(text.splitlines(), path) if not _is_blank(line)]
    lines = [re.sub(r"\s+#\s.*", "", line) for line in lines if not _COMMENT.match(line)]
    check_class_count(max(len(lines) - 2, bool(lines)), str(path))
    if max(map(len, lines)) > _LONGEST_LINE and len(lines) > 1:
        raise PidnetError(f"{path} has a line of more than {_LONGEST_LINE} characters")
    if (
        len(lines) == 1
        and {"name", "id"} <= _find_columns(re.split("[,;\t]", lines[0]), path).keys()
    ):
        raise PidnetError(f"{path} has a header and no classes")
    if len(lines) == 1:
        lines = _split_single_line(lines[0], path)
    return _table(_parse_table(lines, path) or _parse_lines(lines, path), path)


def table_of(document: Any, path: Path) -> ClassTable:
    """Read the classes in parsed JSON or YAML: a list, or a mapping of names and ids or colours."""
    palette = None
    if isinstance(document, dict):
        palette = next((document[key] for key in _PALETTE_KEYS if key in document), None)
        lists = (document.get(key) for key in _LIST_KEYS)
        document = next((each for each in lists if isinstance(each, list | dict)), document)
    if not isinstance(document, list | dict):
        raise PidnetError(f"{path} holds no list of classes")
    check_class_count(max(len(document) - 1, bool(document)), str(path))
    if isinstance(document, list):
        records = [_record(each, path) for each in document]
    elif all(re.fullmatch(_ID, key) for key in document):
        records = [_record(each, path) | {"id": key} for key, each in document.items()]
    else:
        records = [_details(each, path) | {"name": key} for key, each in document.items()]
    if isinstance(palette, list) and len(palette) == len(records):
        records = [{"colour": _text(c, path)} | r for c, r in zip(palette, records, strict=True)]
    return _table(records, path)


def parse_colour(text: str) -> Colour | None:
    """Read `#rrggbb` or `r,g,b`. Return None for anything else."""
    if not re.fullmatch(_COLOUR, text := text.strip()):
        return None
    red, green, blue = (
        bytes.fromhex(text[1:]) if text[0] == "#" else map(int, re.findall(r"\d+", text))
    )
    return (red, green, blue) if max(red, green, blue) <= 255 else None


def is_always_void(name: str) -> bool:
    """Say whether annotation tools use this name for pixels that have no label."""
    return _letters(name) in _ALWAYS_VOID


def plain_name(name: str) -> str:
    """Return a class's name without labelme's underscores around the background."""
    return BACKGROUND if re.fullmatch(f"_+{BACKGROUND}_+", name) else name


def _is_blank(line: str) -> bool:
    return not line.strip(' \t\xa0,;"') or bool(re.fullmatch(r"[-=_]{3,}|sep=.", line.strip()))


def _without_title(lines: list[str], path: Path) -> list[str]:
    """Drop a first line such as `Classes`. One such as `price labels` could also be a class."""
    first = next((n for n, line in enumerate(lines) if not _is_blank(line)), len(lines))
    title, *rest = lines[first:] or [""]
    if all(map(_is_blank, rest)) or _COMMENT.match(title) or re.search(r"\w\s*[,;\t]\s*\w", title):
        return lines
    names = [line for line in rest if not _is_blank(line)]
    if title.strip() == str(len(names)) and not any(re.search(r"\d", name) for name in names):
        return rest  # their count
    if _letters(title) in _HEADINGS or (_TITLE.fullmatch(title) and _is_blank(rest[0])):
        return rest
    if _TITLE.fullmatch(title):
        raise PidnetError(
            f"{path} starts with {title.strip()[:80]!r}; remove that line if it is a title, and"
            " otherwise write id,name on each line"
        )
    return lines


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _record(item: Any, path: Path) -> _Record:
    if not isinstance(item, dict):
        return {"name": _text(item, path)}
    titles, values = [*item], [*item.values()]
    return {key: _text(values[n], path) for key, n in _find_columns(titles, path).items()}


def _details(item: Any, path: Path) -> _Record:
    """Read what a mapping gives for a name."""
    if isinstance(item, dict):
        return _record(item, path)
    text = _text(item, path)
    return {"colour" if parse_colour(text) else "id": text}


def _text(value: Any, path: Path) -> str:
    parts = value[:4] if isinstance(value, list) else [value]
    if not all(isinstance(part, str | int | float) for part in parts):
        raise PidnetError(f"{path} holds no list of classes, but something more deeply nested")
    return ",".join(map(str, parts))


def _find_columns(titles: list[str], path: Path) -> dict[str, int]:
    """Return the place of each known column."""
    letters, places = [*map(_letters, titles)], {}
    for column, spellings in _COLUMNS.items():
        found = [letters.index(spelling) for spelling in spellings if spelling in letters]
        if column == "id" and len(found) > 1:
            raise PidnetError(
                f"{path} has the ids {titles[found[0]]} and {titles[found[1]]}; keep only the"
                " column whose values are in the masks"
            )
        if found:
            places[column] = found[0]
    return places


def _split_single_line(line: str, path: Path) -> list[str]:
    """Split a list such as `road,sky,car`. One class with its id or colour stays as it is."""
    names = [name.strip(' "') for name in re.split("[,;\t]", line.strip(" \t,;"))]
    if any(re.search(r"(^|[\s:=(])\d+\)?$|^#[0-9a-fA-F]{6}$", name) for name in names[:2]):
        names = [line]
    if len(names) == 2 and ", " in line:
        raise PidnetError(f"{path} could hold one class or two; write one class a line")
    check_class_count(len(names), str(path))
    if max(map(len, names)) > _LONGEST_LINE:
        raise PidnetError(f"{path} has a line of more than {_LONGEST_LINE} characters")
    return names


def _parse_table(lines: list[str], path: Path) -> list[_Record]:
    """Read the lines as a table, if the first is a header that has a column of names."""
    delimiter = max(",;\t", key=lines[0].count)
    header, *rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    letters = [*map(_letters, header)]
    # A lone "label" may well be a class, and so may one with numbers beside it.
    if letters in (["label"], ["title"], ["category"]) or any(map(str.isdigit, letters)):
        return []
    if "name" not in (places := _find_columns(header, path)):
        return []
    columns = [["".join(row[n : n + 1]).strip() for row in rows] for n in range(len(header))]
    for n, cells in enumerate(columns):
        numbers = len(rows) > 1 and all(map(str.isdigit, cells)) and len({*cells}) == len(cells)
        if numbers and "id" not in places and (n not in places.values() or n == places["name"]):
            others = [k for k, title in enumerate(letters) if title in _COLUMNS["name"] and k != n]
            if letters[n] in _COLUMNS["name"] and others:  # such as class,label
                places |= {"id": n, "name": others[0] if n == places["name"] else places["name"]}
            elif n != places["name"]:
                raise PidnetError(
                    f"{path} has numbers under {header[n]!r}; head that column id if the masks"
                    " hold them, and otherwise remove it"
                )
    return [{key: columns[n][row] for key, n in places.items()} for row in range(len(rows))]


def _parse_lines(lines: list[str], path: Path) -> list[_Record]:
    bare = [line.replace('"', "").strip(" \t\xa0,;") for line in lines]
    numbered = [re.fullmatch(rf"(?P<name>\D*[^\d\s,;:=-]) (- )?[(\[]?{_ID}[)\]]?", x) for x in bare]
    if all(numbered) and len({m["name"] for m in numbered if m}) == len(bare) > 1:
        return [m.groupdict() for m in numbered if m]  # "road 0", but not "zone 1" and "zone 2"
    fitting = [[m for line in bare if (m := re.fullmatch(each, line))] for each in _LINE_PATTERNS]
    matches = max(fitting, key=len)
    odd = [line for line in bare if line not in {match[0] for match in matches}]
    if matches is fitting[-1] and (detailed := {m[0] for m in fitting[3] + fitting[5]}):
        odd = [line for line in bare if line not in detailed] or bare  # no name ends in `: 3`
    odd += _unread_ids(bare) if matches is fitting[-1] else []
    if all(_NO_NAME.search(match["name"]) for match in matches) or re.match(
        r"\w+ *= *[(\[{]", bare[0]
    ):
        odd += bare
    if odd:
        raise PidnetError(
            f"{path} has the line {odd[0]!r}; write every line alike, as name or name,r,g,b"
        )
    return [match.groupdict() for match in matches]


def _unread_ids(names: list[str]) -> list[str]:
    """Return names that are numbered in some unknown way, unlike `zone 1` and `zone 2`."""
    numbers = {int(found[0]) for name in names if (found := re.search(r"\d{1,5}", name))}
    words = {re.sub(r"[\W\d_]", "", name) for name in names}
    counted = numbers == {*range(len(names))} and len(words) == len(names) > 1
    return names if counted else []


def _table(records: list[_Record], path: Path) -> ClassTable:
    rows, void = list[Row](), list[Row]()
    for record in records:
        if not (name := record.get("name", "").strip()):
            raise PidnetError(f"{path} has a class with no name")
        ids = (_number(record, "id", -1, MAX_MASK_VALUE, path),) if "id" in record else None
        row = Row(plain_name(name), _colour(record, path), ids)
        is_void = ids == (-1,) or (ids == (255,) and _letters(name) in _VOID_AT_255)
        (void if is_void or is_always_void(name) else rows).append(row)
    check_class_count(len(rows), str(path))
    if len({row.ids is None for row in rows}) > 1:
        raise PidnetError(f"{path} gives ids for some classes and not for others")
    if rows[0].ids is None and any(row.name != "__ignore__" for row in void):
        # labelme's __ignore__ takes no id, and any other void line keeps its place.
        places = {record["name"].strip(): n for n, record in enumerate(records)}
        rows, void = (
            [row._replace(ids=(places.get(row.name, 0),)) for row in part] for part in (rows, void)
        )
    rows.sort(key=lambda row: row.ids or ())
    for before, row in pairwise(rows):
        if row.ids and row.ids == before.ids:
            raise PidnetError(f"{path} gives {before.name!r} and {row.name!r} the same id")
    return ClassTable(str(path), tuple(rows), tuple(void))


def _colour(record: _Record, path: Path) -> Colour | None:
    if record.keys() & {*"rgb"}:
        red, green, blue = (_number(record, channel, 0, 255, path) for channel in "rgb")
        return red, green, blue
    text = record.get("colour", "").strip()
    if text and not (parse_colour(text) or parse_colour(f"#{text}")):
        raise PidnetError(
            f"in {path}, the colour of {record['name']!r} is {text!r}, not #rrggbb or three"
            " numbers from 0 to 255"
        )
    return parse_colour(text) or parse_colour(f"#{text}")


def _number(record: _Record, column: str, least: int, most: int, path: Path) -> int:
    text = record.get(column, "").strip()
    match = re.fullmatch(r"(-?[0-9]{1,5})([.,]0*)?", text)
    if not match or not least <= int(match[1]) <= most:
        raise PidnetError(
            f"in {path}, {column} of {record['name']!r} is {text!r}, not a number from 0 to {most}"
        )
    return int(match[1])
