"""Finding a data set's own class file, and combining it with the classes that a user states."""

from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path

from pidnet_deploy.artifacts.card import Colour
from pidnet_deploy.artifacts.class_files import (
    BACKGROUND,
    ClassTable,
    Row,
    is_always_void,
    read_table,
)
from pidnet_deploy.artifacts.classes import canonical
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.limits import MAX_CLASSES, check_class_count
from pidnet_deploy.data.folders import files_named

CLASS_FILES = (
    *(f"{stem}.{kind}" for stem in ("classes", "labelmap") for kind in ("txt", "csv", "json")),
    *"classes.yaml class_names.txt class_dict.csv labels.txt label_colors.txt obj.names".split(),
    "_classes.csv",  # Roboflow's
    "dataset_meta.json",  # Datumaro's
)


def find_class_table(folders: Iterable[Path]) -> ClassTable | None:
    """Read the class files in the first of these folders that has any. They must agree."""
    for folder in folders:
        if tables := [*map(read_table, files_named(folder, CLASS_FILES))]:
            for other in tables[1:]:
                if [*map(canonical, other.names)] != [*map(canonical, tables[0].names)]:
                    raise PidnetError(
                        f"{tables[0].source} and {other.source} list different classes; choose one"
                        " with --classes"
                    )
            return max(tables, key=lambda table: (table.has_ids, bool(table.rows[0].colour)))
    return None


def table_of_names(
    names: Iterable[str], source: object, colours: Iterable[Colour | None] = ()
) -> ClassTable:
    """Return the classes that shapes are labelled with. Spellings of one name are one class."""
    rows: dict[str, Row] = {}
    for name, colour in zip_longest(names, colours):
        if not canonical(name):
            raise PidnetError(f"{source} has a class with no name")
        if not is_always_void(name):
            rows.setdefault(canonical(name), Row(name, colour))
    if len(rows) >= MAX_CLASSES:
        check_class_count(len(rows) + 1, f"{source}, with its background,")
    return ClassTable(str(source), tuple(rows.values()))


def with_background(table: ClassTable) -> ClassTable:
    """Put the background first, unless the table has it."""
    if BACKGROUND in map(canonical, table.names):
        return table
    background = Row(BACKGROUND, (0, 0, 0), (0,) if table.has_ids else None)
    return table._replace(rows=(background, *table.rows))


def merged(first: ClassTable, second: ClassTable) -> ClassTable:
    """Add the classes that only the second table has."""
    known = {*map(canonical, first.names)}
    new = tuple(row for row in second.rows if canonical(row.name) not in known)
    return first._replace(rows=first.rows + new, omitted=first.omitted + second.omitted)


def with_stated_order(stated: ClassTable, own: ClassTable) -> ClassTable:
    """Take the user's classes for shapes. Those that the list omits can only be made void."""
    listed = {*map(canonical, stated.names)}
    return stated._replace(omitted=tuple(x for x in own.names if canonical(x) not in listed))


def completed(stated: ClassTable, own: ClassTable) -> ClassTable:
    """Fill in the ids and colours that the user's list of names leaves to the data's own file.

    Classes are paired by name, or by their order if the user renames them.
    """
    if stated.has_ids or any(row.colour for row in stated.rows):
        return stated
    if not (own.has_ids or any(row.colour for row in own.rows)):
        return stated
    if len(stated.rows) == len(own.rows) - 1 and canonical(own.names[0]) == BACKGROUND:
        stated = with_background(stated)
    by_name = {canonical(row.name): row for row in own.rows}
    if by_name.keys() <= {*map(canonical, stated.names)}:
        absent = Row("", None, () if own.has_ids else None)
        partners = [by_name.get(canonical(name), absent) for name in stated.names]
    elif len(stated.rows) == len(own.rows):
        partners = [*own.rows]
    else:
        return stated
    rows = (row._replace(name=name) for name, row in zip(stated.names, partners, strict=True))
    return ClassTable(stated.source, tuple(rows), stated.void + own.void)
