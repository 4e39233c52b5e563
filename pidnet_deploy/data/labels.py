"""Reading masks into a model's own class ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Colour, format_size
from pidnet_deploy.artifacts.classes import (
    BUILT_IN,
    CAMVID,
    CAMVID_AUTHORS,
    CITYSCAPES,
    Classes,
    are_numbers,
    canonical,
    numbered,
)
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.limits import MAX_CLASSES
from pidnet_deploy.data.layouts import Dataset, Sample
from pidnet_deploy.imaging.images import Pixels, opened, to_pixels

Labels = NDArray[np.int16]
VOID = -1
_UNKNOWN = -2
_MOST_USUAL_CLASSES = 64
CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)
_CAMVID_DRIVES = re.compile(r"(0001TP|0006R0|0016E5|Seq05VD)_", re.IGNORECASE)


@dataclass(frozen=True)
class Convention:
    """How a data set writes its classes into masks."""

    name: str
    classes: Classes
    ids: Sequence[int] | None  # each class's value in a mask; None where masks hold colours
    void: Sequence[int] | None  # None where every other value is void


class LabelReader:
    """Reads the masks of one data set, for one model."""

    def __init__(self, dataset: Dataset, classes: Classes) -> None:
        self.convention = convention = _convention(dataset, classes)
        targets = _match(convention, list(classes))
        names = dict(zip(targets, convention.classes, strict=True))
        # The model's classes, under the data's names where the model has none.
        self.names = [*names.values()] if are_numbers([*classes]) else [*classes]
        values = convention.ids or [_packed(colour) for colour in convention.classes.values()]
        self._table = dict.fromkeys(convention.void or (), VOID)
        self._table.update(zip(values, targets, strict=True))

    def read(self, path: Path) -> Labels:
        """Return a mask's class ids, with VOID for pixels that have none."""
        values, coloured = _stored(path, as_colours=self.convention.ids is None)
        if coloured and self.convention.ids is not None:
            raise PidnetError(f"{path} holds colours, and the other masks hold class ids")
        present = np.flatnonzero(np.bincount(values.ravel()))
        other = VOID if self.convention.void is None else _UNKNOWN
        lookup = np.zeros(present[-1] + 1, np.int16)
        lookup[present] = [self._table.get(int(value), other) for value in present]
        if len(unknown := present[lookup[present] == _UNKNOWN]):
            raise PidnetError(self._complaint(path, int(unknown[0])))
        return lookup[values]

    def read_pair(self, sample: Sample) -> tuple[Pixels, Labels]:
        """Return a labelled image and its class ids."""
        assert sample.mask is not None
        image, labels = to_pixels(sample.image), self.read(sample.mask)
        if labels.shape != image.shape[:2]:
            raise PidnetError(
                f"the mask {sample.mask} is {format_size(labels.shape)}, and its image is"
                f" {format_size(image.shape[:2])}"
            )
        return image, labels

    def _complaint(self, path: Path, value: int) -> str:
        convention = self.convention
        if convention.ids is None:
            return (
                f"{path} has the colour {tuple(value.to_bytes(3, 'big'))}, which is no class's;"
                " pass --classes with a name,r,g,b line for each class"
            )
        return (
            f"{path} has the id {value}, and {convention.name} has ids 0 to {max(convention.ids)}"
            f" (void is {', '.join(map(str, convention.void or ()))})"
        )


def discover_classes(dataset: Dataset) -> Classes:
    """Return a known data set's classes, or as many numbered ones as the masks use."""
    convention = _convention(dataset, numbered(1))
    if convention.name != "the model":
        return convention.classes
    masks = [sample.mask for sample in dataset.samples if sample.mask]
    counts = np.zeros(MAX_CLASSES, np.int64)
    for mask in masks:
        values, coloured = _stored(mask)
        if coloured:
            raise PidnetError(
                f"{mask} holds colours; pass --classes with a name,r,g,b line for each class"
            )
        if values.max() >= MAX_CLASSES:
            raise PidnetError(f"{mask} has the id {values.max()}; ids must be below {MAX_CLASSES}")
        counts += np.bincount(values.ravel(), minlength=MAX_CLASSES)
    used = np.flatnonzero(counts[:255])
    count = int(used.max(initial=1)) + 1
    if count == len(CAMVID) + 1 and _convention(dataset, CAMVID).name == "CamVid":
        return CAMVID  # whose void is the id after its last class
    if count > _MOST_USUAL_CLASSES and (2 * len(used) < count or counts[1:255].sum() < counts[255]):
        raise PidnetError(
            f"the masks of {dataset.root} use {len(used)} values up to {count - 1}, which look like"
            " shades of grey. Save ids 0, 1, 2 and so on, resized by nearest neighbour; or, if"
            " these are the ids, name them with --classes"
        )
    return numbered(count)


def _covered(mask: Path, classes: Classes) -> int:
    """Count a colour mask's pixels that have one of these classes' colours."""
    colours = [_packed(colour) for colour in classes.values()]
    return int(np.isin(_stored(mask, as_colours=True)[0], colours).sum())


def _packed(colour: Colour) -> int:
    return int.from_bytes(bytes(colour), "big")


def _stored(path: Path, *, as_colours: bool = False) -> tuple[NDArray[np.int32], bool]:
    """Return a mask's values, and whether they are packed colours. A palette image gives ids."""
    with opened(path) as image:
        if image.format == "JPEG":
            raise PidnetError(f"the mask {path} is a JPEG, which alters ids; save masks as PNG")
        if not as_colours and image.mode not in ("RGB", "RGBA", "CMYK"):
            band = image.getchannel(0) if image.mode in ("LA", "PA") else image
            values = np.asarray(band.convert("L") if band.mode == "1" else band).astype(np.int32)
            if values.min() < 0 or values.max() > 0xFFFF:
                raise PidnetError(f"the mask {path} has values outside 0 to 65535")
            return values, False
        red, green, blue = np.asarray(image.convert("RGB")).astype(np.int32).transpose(2, 0, 1)
    if not as_colours and np.array_equal(red, green) and np.array_equal(red, blue):
        return red, False
    return red << 16 | green << 8 | blue, True


def _convention(dataset: Dataset, classes: Classes) -> Convention:
    masks = [sample.mask for sample in dataset.samples if sample.mask]
    first = masks[0]
    if first.stem.endswith("_gtFine_labelIds"):
        return Convention("Cityscapes", CITYSCAPES, CITYSCAPES_IDS, None)
    if first.stem.endswith("_gtFine_labelTrainIds"):
        return Convention("Cityscapes", CITYSCAPES, range(len(CITYSCAPES)), [255])

    if first.parent.name.lower() == "segmentationclasscontext":
        count = 59 if len(classes) == 59 else 60
        context = BUILT_IN[f"pascal-context-{count}"]
        return Convention("PASCAL Context", context, range(60 - count, 60), [0, 255])

    coloured = first.stem.endswith("_L") or any(_stored(mask)[1] for mask in masks[:8])
    names = [*classes]
    could_be_camvid = {*map(canonical, names)} == {*CAMVID} or (
        are_numbers(names) and len(names) == len(CAMVID)
    )
    camvid_layout = coloured or first.parent.name.lower().endswith("annot")
    own_colours = (
        coloured
        and not are_numbers(names)
        and sum(_covered(mask, classes) - _covered(mask, CAMVID) for mask in masks[:8]) > 0
    )
    if not own_colours and (
        _CAMVID_DRIVES.match(first.name) or (could_be_camvid and camvid_layout)
    ):
        if coloured:
            return Convention("CamVid", CAMVID_AUTHORS, None, None)
        return Convention("CamVid", CAMVID, range(len(CAMVID)), [len(CAMVID), 255])

    if coloured:  # black, and Pascal VOC's border colour, are void unless a class has them
        return Convention("the model", classes, None, [0, _packed((224, 224, 192))])
    if len(classes) == 2 and all(np.isin(_stored(mask)[0], (0, 255)).all() for mask in masks):
        return Convention("the model", classes, [0, 255], [])
    return Convention("the model", classes, range(len(classes)), [255])


def _match(convention: Convention, names: list[str]) -> list[int]:
    """Return the model's id for each of the data's classes."""
    wanted = [*convention.classes]
    if are_numbers(names):
        if len(names) != len(wanted):
            raise PidnetError(
                f"the model has {len(names)} classes and {convention.name} has {len(wanted)}"
            )
        return list(range(len(names)))
    ids = {canonical(name): index for index, name in enumerate(names)}
    if missing := [name for name in wanted if canonical(name) not in ids]:
        raise PidnetError(
            f"the data is {convention.name}, and the model has no class named {', '.join(missing)};"
            " use data with the model's classes, or rename them with --classes"
        )
    return [ids[canonical(name)] for name in wanted]
