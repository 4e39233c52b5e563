"""Working out which class each value of a data set's masks stands for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, islice
from pathlib import Path

import numpy as np

from pidnet_deploy.artifacts.class_files import BACKGROUND, ClassTable, Row
from pidnet_deploy.artifacts.classes import Classes, canonical, default_colour
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.limits import MAX_CLASSES
from pidnet_deploy.data import public_sets
from pidnet_deploy.data.class_tables import with_background
from pidnet_deploy.data.dataset import Dataset, evenly_spaced
from pidnet_deploy.data.raster import GREY, Raster, packed

VOID = -1
MODEL = "the model"  # the source of classes that the data does not state
_SAMPLED_MASKS = 16  # with something drawn on them
_MAX_PLAUSIBLE_CLASSES = 64
_LEAST_GREY_STEP = 5  # ids such as 0, 10 and 20 were spread out to be seen
_VOC_BORDER = packed((224, 224, 192))


@dataclass(frozen=True)
class Encoding:
    """The data's classes, and the index among them, or VOID, of each value of a mask."""

    table: ClassTable
    values: dict[int, int] = field(default_factory=dict)  # empty where annotations name classes
    by_colour: bool = False
    others_are_void: bool = False
    palette: dict[int, int] = field(default_factory=dict)  # of palette masks that are read by id
    added_background: bool = False  # for the pixels that nobody labelled


class _Masks:
    """The masks of every split, so that any part of a data set is read in the same way.

    It decodes as few as a question needs.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, every = dataset, dataset.layout.labelled_samples or dataset.samples
        spread = evenly_spaced(every, _SAMPLED_MASKS)
        self._samples = [*spread, *(each for each in every if each not in spread)]
        annotation = every[0].annotation
        assert annotation
        self.first = annotation.path

    def __iter__(self) -> Iterator[Raster]:
        for sample in self._samples:
            try:
                raster = self._dataset.decode(sample)
            except PidnetError:  # a command that reads this sample says what is wrong
                continue
            yield raster

    def hold(self, wanted: Callable[[int], bool], *, as_colours: bool = False) -> bool:
        """Say whether any mask has such a value. A JPEG's blurred values do not count."""
        known = self._dataset.layout.values_seen
        for sample in self._samples:
            if sample not in known:
                known[sample] = (), ()
                with suppress(PidnetError):
                    if not (one := self._dataset.decode(sample)).lossy:
                        known[sample] = (
                            (found := one.present()).tolist(),
                            one.colours(found).tolist(),
                        )
            if any(map(wanted, known[sample][as_colours])):
                return True
        return False

    @cached_property
    def some(self) -> list[Raster]:
        """Return a few masks, with blank ones only if there are no others."""
        drawn = [*islice((one for one in self if one.values.any()), _SAMPLED_MASKS)]
        return drawn or [self._dataset.decode(self._samples[0])]

    def first_coloured(self) -> Path:
        coloured = (x.annotation for x in self._samples if self._dataset.decode(x).coloured)
        return next(annotation.path for annotation in coloured if annotation)

    def shown_colours(self) -> set[int]:
        return {int(value) for one in self.some for value in one.colours(one.present())}


def find_encoding(dataset: Dataset, model: Classes | None) -> Encoding:
    """Take the classes that are stated, or else a public data set's, the model's or the masks'."""
    table = dataset.class_table
    if dataset.layout.has_shapes:
        assert table
        void = dataset.options.parsed_void().names
        dropped = tuple(Row(name) for name in table.omitted if canonical(name) in void)
        table = table._replace(void=table.void + dropped)
        kept = _without_void(with_background(table), dataset, by_id=False)
        return Encoding(kept, added_background=BACKGROUND not in map(canonical, table.names))
    masks = _Masks(dataset)
    if public := public_sets.recognise(masks.first, masks.some, model, table):
        table, by_colour = _without_void(public.table, dataset), public.by_colour
        values = _colour_values(table, dataset) if by_colour else _id_values(table, dataset)
        return Encoding(table, values, by_colour, public.others_are_void)
    if table is None and model:
        # A generated colour says nothing of the data, and is the next id's in VOC's palette.
        generated = any(colour == default_colour(n) for n, colour in enumerate(model.values()))
        usable = not generated or any(one.coloured for one in masks.some)
        table = ClassTable(MODEL, tuple(Row(k, v if usable else None) for k, v in model.items()))
    if _holds_colours(masks, table):
        return _by_colour(table, dataset, masks)
    return _by_id(table or _count_classes(dataset, masks), dataset, masks)


def _holds_colours(masks: _Masks, table: ClassTable | None) -> bool:
    """Say whether to read the masks' colours, and not their ids."""
    if any(one.coloured for one in masks.some):
        return True
    listed = [packed(row.colour) if row.colour else None for row in table.rows] if table else []
    if table is None or not any(listed):
        return False
    shown = masks.shown_colours() - {0, _VOC_BORDER}
    if all(one.palette is None for one in masks.some):  # grey, which may be the classes' colours
        return bool(shown) and shown <= {*listed} and not table.has_ids and table.source != MODEL
    if shown and shown <= {*listed}:
        return True
    # Some stated colours at other indices: reading by id would swap those classes in silence.
    by_id = {n: colour for n, colour in enumerate(listed) if not table.has_ids}
    by_id |= {n: listed[k] for k, row in enumerate(table.rows) for n in row.ids or ()}
    used = _used_palette(masks).items()
    moved = any(colour and colour in listed and by_id.get(n) != colour for n, colour in used)
    return moved and table.source != MODEL


def _used_palette(masks: _Masks) -> dict[int, int]:
    with_palettes = (one for one in masks.some if one.palette is not None)
    return {int(n): int(one.colours(n)) for one in with_palettes for n in one.present()}


def _by_colour(table: ClassTable | None, dataset: Dataset, masks: _Masks) -> Encoding:
    if table is None or not any(row.colour for row in table.rows):
        raise PidnetError(
            f"{masks.first_coloured()} holds colours; pass --classes with a name,r,g,b line for"
            " each class"
        )
    table = _without_void(table, dataset)
    values, added = _colour_values(table, dataset), False
    if BACKGROUND in dataset.options.parsed_void().names:
        values.setdefault(0, VOID)
    if 0 not in values and (masks.some[0].lossy or masks.hold(lambda c: c == 0, as_colours=True)):
        added = BACKGROUND not in map(canonical, table.names)
        table = with_background(table)
        values = _colour_values(table, dataset)
        values[0] = [*map(canonical, table.names)].index(BACKGROUND)
    return Encoding(table, values, by_colour=True, added_background=added)


def _colour_values(table: ClassTable, dataset: Dataset) -> dict[int, int]:
    values: dict[int, int] = {}
    for index, row in enumerate(table.rows):
        if row.colour and (other := values.setdefault(packed(row.colour), index)) != index:
            raise PidnetError(
                f"{table.source} gives {table.names[other]!r} and {row.name!r} the same colour"
            )
    void = [packed(row.colour) for row in table.void if row.colour]
    void += dataset.options.parsed_void().colours
    lossy = dataset.decode(dataset.samples[0]).lossy
    return ({} if lossy else {_VOC_BORDER: VOID}) | values | dict.fromkeys(void, VOID)


def _by_id(table: ClassTable, dataset: Dataset, masks: _Masks) -> Encoding:
    void, added = dataset.options.parsed_void(), False
    if len(table.rows) == 1:  # a binary task
        if table.rows[0].ids in (None, (0,), (1,)):
            table = table._replace(rows=(table.rows[0]._replace(ids=None),))
        table, added = with_background(table), True
    if not table.has_ids or [row.ids for row in table.rows] == [(0,), (1,)]:
        binary = (
            len(table.rows) == 2 and not void.ids & {0, 255} and _black_and_white(masks, void.ids)
        )
        ids = [0, 255] if binary else _ids_in_order(table, void.ids, masks)
        rows = (row._replace(ids=(n,)) for row, n in zip(table.rows, ids, strict=True))
        table = table._replace(rows=tuple(rows))
    table = _without_void(table, dataset)
    values = _id_values(table, dataset, usual_void=not masks.some[0].lossy)
    if BACKGROUND in void.names:
        values.setdefault(0, VOID)
    if (
        0 not in values
        and BACKGROUND not in map(canonical, table.names)
        and masks.hold(lambda n: n == 0)
    ):
        ids = [n for row in table.rows for n in row.ids or ()]
        if ids == [*range(1, len(ids) + 1)] and not masks.hold(lambda n: n == ids[-1]):
            raise PidnetError(
                f"{table.source} counts from 1, and the masks hold 0 but no {ids[-1]}. Count from 0"
                f" if 0 is {table.names[0]!r}, and otherwise add the line 0,background"
            )
        table, added = with_background(table), True
        values = _id_values(table, dataset)
    return Encoding(table, values, palette=_used_palette(masks), added_background=added)


def _id_values(table: ClassTable, dataset: Dataset, *, usual_void: bool = True) -> dict[int, int]:
    options = dataset.options.parsed_void()
    values = {n: index for index, row in enumerate(table.rows) for n in row.ids or ()}
    void = [*options.ids, *(n for row in table.void for n in row.ids or ())]
    void += [colour // GREY for colour in options.colours if colour % GREY == 0]
    return ({255: VOID} if usual_void else {}) | values | dict.fromkeys(void, VOID)


def _black_and_white(masks: _Masks, void: frozenset[int]) -> bool:
    return not masks.hold(lambda value: value not in (0, 255, *void))


def _ids_in_order(table: ClassTable, void: frozenset[int], masks: _Masks) -> Sequence[int]:
    """Number the classes from 0. They skip the void ids, if the masks show that they do."""
    plain = range(len(table.rows))
    if table.has_ids or not void.intersection(plain):
        return plain
    skipping = [*islice((n for n in count() if n not in void), len(plain))]
    if masks.hold(lambda value: value in skipping and value not in plain):
        return skipping
    first = min(void)
    if canonical(table.names[first]) in ("void", "unlabeled", "unlabelled", "undefined"):
        return plain
    raise PidnetError(
        f"with --void {first}, either {table.names[first]!r} of {table.source} is void or it has"
        f" the id {skipping[first]}, and the masks do not show which. Pass --void with its name, or"
        " --classes with an id,name line for each class"
    )


def _without_void(table: ClassTable, dataset: Dataset, *, by_id: bool = True) -> ClassTable:
    """Move the classes that `--void` names, by their name, id or colour, to the void rows."""
    void = dataset.options.parsed_void()
    if unknown := void.names - {BACKGROUND, *(canonical(x.name) for x in table.rows + table.void)}:
        raise PidnetError(
            f"--void {min(unknown)} is no id, colour or class; the classes are"
            f" {', '.join(table.names)}"
        )
    if not by_id and (void.ids or void.colours):
        raise PidnetError("this data has shapes and no masks, so give --void a class's name")

    def is_void(row: Row) -> bool:
        if canonical(row.name) in void.names:
            return True
        if row.ids is None:
            return row.colour is not None and packed(row.colour) in void.colours
        return bool(row.ids) and {*row.ids} <= void.ids

    if not (rows := tuple(row for row in table.rows if not is_void(row))):
        raise PidnetError("--void leaves no class")
    return ClassTable(table.source, rows, table.void + tuple(filter(is_void, table.rows)))


def _count_classes(dataset: Dataset, masks: _Masks) -> ClassTable:
    """Return as many numbered classes as the masks use."""
    void, used = dataset.options.parsed_void().ids, set[int]()
    mid, white = 0, 0
    for one in masks:
        if not (one.lossy or one.coloured):  # reading such a one later says what is wrong with it
            used.update(one.present().tolist())
            white += (found := int(np.count_nonzero(one.values == 255)))
            mid += int(np.count_nonzero(one.values)) - found
    used -= {255, *void}
    ids = [n for n in range(max(used, default=0) + 1) if n not in void]
    steps = {*np.diff(sorted({0, *used})).tolist()}
    evenly_spread = len(used) > 2 and len(steps) == 1 and min(steps) >= _LEAST_GREY_STEP
    if (
        evenly_spread
        or len(ids) > MAX_CLASSES
        or (len(ids) > _MAX_PLAUSIBLE_CLASSES and (2 * len(used) < len(ids) or mid < white))
    ):
        raise _shades_of_grey(dataset.root, sorted(used))
    numbered = len(ids) >= 2 and bool(void)
    rows = (Row(str(n), None, (ids[n],) if numbered else None) for n in range(max(len(ids), 2)))
    return ClassTable("the masks", tuple(rows))


def _shades_of_grey(root: Path, used: list[int]) -> PidnetError:
    values = ", ".join(map(str, used)) if len(used) <= 8 else f"{len(used)} values up to {used[-1]}"
    return PidnetError(
        f"the masks of {root} use {values}, which look like shades of grey. If each is a class,"
        " pass --classes with a line such as 128,road for each; if one is void, pass --void with"
        " it; and if they come from smooth resizing, resize by nearest neighbour"
    )
