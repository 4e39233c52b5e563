"""The public data sets whose masks have a fixed meaning, and come with no class file."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pidnet_deploy.artifacts.class_files import ClassTable, Row
from pidnet_deploy.artifacts.classes import (
    BUILT_IN,
    CAMVID,
    CAMVID_AUTHORS,
    CITYSCAPES,
    Classes,
    are_numbers,
    canonical,
)
from pidnet_deploy.data.raster import Raster, packed

CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)
_CAMVID_DRIVES = re.compile(r"(0001TP|0006R0|0016E5|Seq05VD)_", re.IGNORECASE)
_SEGNET_VOID = 11


class PublicSet(NamedTuple):
    """Its classes, and how its masks store them."""

    table: ClassTable
    by_colour: bool = False
    others_are_void: bool = False


def recognise(
    first: Path, rasters: Sequence[Raster], model: Classes | None, stated: ClassTable | None
) -> PublicSet | None:
    """Recognise a public data set from its first mask's path, and the pixels of some masks.

    Stated classes win, unless they only repeat the public names.
    """
    if stated and stated.has_ids:
        return None
    found = _by_format(first, model) or _camvid(first, rasters, model, stated)
    if found and stated and {*map(canonical, stated.names)} != {*map(canonical, found.table.names)}:
        return None
    return found


def _by_format(first: Path, model: Classes | None) -> PublicSet | None:
    """These endings and this folder are part of the data sets' own formats."""
    if first.stem.endswith("_gtFine_labelIds"):
        return PublicSet(_table("Cityscapes", CITYSCAPES, CITYSCAPES_IDS), others_are_void=True)
    if first.stem.endswith("_gtFine_labelTrainIds"):
        return PublicSet(_table("Cityscapes", CITYSCAPES, range(len(CITYSCAPES))))
    if first.parent.name.lower() == "segmentationclasscontext":
        count = 59 if len(model or ()) == 59 else 60
        classes = BUILT_IN[f"pascal-context-{count}"]
        return PublicSet(
            _table("PASCAL Context", classes, range(60 - count, 60), [0] * (60 - count))
        )
    return None


def _camvid(
    first: Path, rasters: Sequence[Raster], model: Classes | None, stated: ClassTable | None
) -> PublicSet | None:
    """People relabel CamVid's frames, so the masks must hold its colours or its void as well."""
    names, drives = [*(model or ())], bool(_CAMVID_DRIVES.match(first.name))
    fits_model = {*map(canonical, names)} == {*CAMVID} or (
        are_numbers(names) and len(names) == len(CAMVID)
    )
    if first.stem.endswith("_L") or any(raster.coloured for raster in rasters):
        own = [row.colour for row in stated.rows] if stated else [*(model or {}).values()]
        theirs = _pixels_in(rasters, map(packed, CAMVID.values()))
        ours = 0 if are_numbers(names) else _pixels_in(rasters, map(packed, filter(None, own)))
        better = theirs > ours or (theirs and {*own} == {*CAMVID.values()})
        if better and (fits_model or (drives and first.stem.endswith("_L"))):
            return PublicSet(_table("CamVid", CAMVID_AUTHORS, None), True, True)
        return None
    layout = first.parent.name.lower().endswith("annot")
    has_void = any(_SEGNET_VOID in raster.present() for raster in rasters)
    same_order = not stated or [*map(canonical, stated.names)] == [*CAMVID]
    if (layout and drives and has_void) or (fits_model and same_order and (layout or has_void)):
        return PublicSet(_table("CamVid", CAMVID, range(len(CAMVID)), [_SEGNET_VOID]))
    return None


def _table(
    name: str, classes: Classes, ids: Sequence[int] | None, void: Sequence[int] = ()
) -> ClassTable:
    rows = (
        Row(*pair, None if ids is None else (ids[n],)) for n, pair in enumerate(classes.items())
    )
    return ClassTable(name, tuple(rows), (Row("void", None, tuple(void)),))


def _pixels_in(rasters: Sequence[Raster], colours: Iterable[int]) -> int:
    wanted = [*colours]
    return sum(int(np.isin(one.colours(one.values), wanted).sum()) for one in rasters)
