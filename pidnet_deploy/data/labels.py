"""Translating a data set's annotations into a model's class ids."""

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
from pidnet_deploy.data.dataset import Annotation, Dataset, Sample
from pidnet_deploy.imaging.images import Pixels, to_pixels

Labels = NDArray[np.int16]
VOID = -1
_UNKNOWN = -2
_OWN = "the model"  # the name of an encoding that is no public data set's
_MAX_PLAUSIBLE_CLASSES = 64
CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)
_CAMVID_DRIVES = re.compile(r"(0001TP|0006R0|0016E5|Seq05VD)_", re.IGNORECASE)


@dataclass(frozen=True)
class LabelEncoding:
    """Which pixel value stands for each class in a data set's masks."""

    name: str
    classes: Classes
    ids: Sequence[int] | None  # each class's value in a mask; None where masks hold colours
    void: Sequence[int] | None  # None where every other value is void


class LabelReader:
    """Reads the labels of one data set in the class ids of one model."""

    def __init__(self, dataset: Dataset, classes: Classes) -> None:
        self._encoding = encoding = _detect_encoding(dataset, classes)
        targets = _model_ids(encoding, list(classes))
        names = dict(zip(targets, encoding.classes, strict=True))
        # The model's classes, under the data's names where the model has none.
        self.names = [*names.values()] if are_numbers([*classes]) else [*classes]
        values = encoding.ids or [_packed(colour) for colour in encoding.classes.values()]
        self._table = dict.fromkeys(encoding.void or (), VOID)
        self._table.update(zip(values, targets, strict=True))

    def read(self, annotation: Annotation) -> Labels:
        """Return each pixel's class id, or VOID where it has none."""
        path = annotation.path
        values, coloured = annotation.decode(as_colours=self._encoding.ids is None)
        if coloured and self._encoding.ids is not None:
            raise PidnetError(f"{path} holds colours, and the other masks hold class ids")
        present = np.flatnonzero(np.bincount(values.ravel()))
        other = VOID if self._encoding.void is None else _UNKNOWN
        lookup = np.zeros(present[-1] + 1, np.int16)
        lookup[present] = [self._table.get(int(value), other) for value in present]
        if len(unknown := present[lookup[present] == _UNKNOWN]):
            raise PidnetError(self._describe_unknown(path, int(unknown[0])))
        return lookup[values]

    def read_pair(self, sample: Sample) -> tuple[Pixels, Labels]:
        """Return a labelled image and its class ids."""
        assert sample.annotation is not None
        image, labels = to_pixels(sample.image), self.read(sample.annotation)
        if labels.shape != image.shape[:2]:
            raise PidnetError(
                f"the mask {sample.annotation.path} is {format_size(labels.shape)}, and its image"
                f" is {format_size(image.shape[:2])}"
            )
        return image, labels

    def _describe_unknown(self, path: Path, value: int) -> str:
        encoding = self._encoding
        if encoding.ids is None:
            return (
                f"{path} has the colour {tuple(value.to_bytes(3, 'big'))}, which is no class's;"
                " pass --classes with a name,r,g,b line for each class"
            )
        return (
            f"{path} has the id {value}, and {encoding.name} has ids 0 to {max(encoding.ids)}"
            f" (void is {', '.join(map(str, encoding.void or ()))})"
        )


def read_sample(sample: Sample, reader: LabelReader | None) -> tuple[Pixels, Labels | None]:
    """Decode an image, and with a `reader` its labels."""
    return reader.read_pair(sample) if reader else (to_pixels(sample.image), None)


def discover_classes(dataset: Dataset) -> Classes:
    """Return a known data set's classes, or as many numbered ones as the masks use."""
    encoding = _detect_encoding(dataset, numbered(1))
    if encoding.name != _OWN:
        return encoding.classes
    counts = np.zeros(MAX_CLASSES, np.int64)
    for annotation in _annotations(dataset):
        mask, (values, coloured) = annotation.path, annotation.decode()
        if coloured:
            raise PidnetError(
                f"{mask} holds colours; pass --classes with a name,r,g,b line for each class"
            )
        if values.max() >= MAX_CLASSES:
            raise PidnetError(f"{mask} has the id {values.max()}; ids must be below {MAX_CLASSES}")
        counts += np.bincount(values.ravel(), minlength=MAX_CLASSES)
    used = np.flatnonzero(counts[:255])
    count = int(used.max(initial=1)) + 1
    if count == len(CAMVID) + 1 and _detect_encoding(dataset, CAMVID).name == "CamVid":
        return CAMVID  # whose void is the id after its last class
    if count > _MAX_PLAUSIBLE_CLASSES and (
        2 * len(used) < count or counts[1:255].sum() < counts[255]
    ):
        raise PidnetError(
            f"the masks of {dataset.root} use {len(used)} values up to {count - 1}, which look like"
            " shades of grey. Save ids 0, 1, 2 and so on, resized by nearest neighbour; or, if"
            " these are the ids, name them with --classes"
        )
    return numbered(count)


def _annotations(dataset: Dataset) -> list[Annotation]:
    return [sample.annotation for sample in dataset.samples if sample.annotation]


def _pixels_in_palette(annotations: Sequence[Annotation], classes: Classes) -> int:
    """Count the pixels that have one of these classes' colours."""
    colours = [_packed(colour) for colour in classes.values()]
    return sum(int(np.isin(one.decode(as_colours=True)[0], colours).sum()) for one in annotations)


def _packed(colour: Colour) -> int:
    return int.from_bytes(bytes(colour), "big")


def _detect_encoding(dataset: Dataset, classes: Classes) -> LabelEncoding:
    """Recognise a public data set by its file names, or else assume the model's own classes."""
    annotations = _annotations(dataset)
    first, some = annotations[0].path, annotations[:8]
    if first.stem.endswith("_gtFine_labelIds"):
        return LabelEncoding("Cityscapes", CITYSCAPES, CITYSCAPES_IDS, None)
    if first.stem.endswith("_gtFine_labelTrainIds"):
        return LabelEncoding("Cityscapes", CITYSCAPES, range(len(CITYSCAPES)), [255])

    if first.parent.name.lower() == "segmentationclasscontext":
        count = 59 if len(classes) == 59 else 60
        context = BUILT_IN[f"pascal-context-{count}"]
        return LabelEncoding("PASCAL Context", context, range(60 - count, 60), [0, 255])

    coloured = first.stem.endswith("_L") or any(one.decode()[1] for one in some)
    names = [*classes]
    could_be_camvid = {*map(canonical, names)} == {*CAMVID} or (
        are_numbers(names) and len(names) == len(CAMVID)
    )
    camvid_layout = coloured or first.parent.name.lower().endswith("annot")
    own_colours = (
        coloured
        and not are_numbers(names)
        and _pixels_in_palette(some, classes) > _pixels_in_palette(some, CAMVID)
    )
    if not own_colours and (
        _CAMVID_DRIVES.match(first.name) or (could_be_camvid and camvid_layout)
    ):
        if coloured:
            return LabelEncoding("CamVid", CAMVID_AUTHORS, None, None)
        return LabelEncoding("CamVid", CAMVID, range(len(CAMVID)), [len(CAMVID), 255])

    if coloured:  # black, and Pascal VOC's border colour, are void unless a class has them
        return LabelEncoding(_OWN, classes, None, [0, _packed((224, 224, 192))])
    if len(classes) == 2 and all(np.isin(one.decode()[0], (0, 255)).all() for one in annotations):
        return LabelEncoding(_OWN, classes, [0, 255], [])
    return LabelEncoding(_OWN, classes, range(len(classes)), [255])


def _model_ids(encoding: LabelEncoding, names: list[str]) -> list[int]:
    """Return the model's id for each of the data's classes."""
    data_names = [*encoding.classes]
    if are_numbers(names):
        if len(names) != len(data_names):
            raise PidnetError(
                f"the model has {len(names)} classes and {encoding.name} has {len(data_names)}"
            )
        return list(range(len(names)))
    ids = {canonical(name): index for index, name in enumerate(names)}
    if missing := [name for name in data_names if canonical(name) not in ids]:
        raise PidnetError(
            f"the data is {encoding.name}, and the model has no class named {', '.join(missing)};"
            " use data with the model's classes, or rename them with --classes"
        )
    return [ids[canonical(name)] for name in data_names]
