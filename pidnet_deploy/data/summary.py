"""What was understood of a data set. These structs are the JSON of `pidnet-data`."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from pathlib import Path

from msgspec import Struct

from pidnet_deploy.artifacts.card import Colour, Size, format_size
from pidnet_deploy.core.files import PathLike, as_path, printable
from pidnet_deploy.core.workers import usable_cores
from pidnet_deploy.data.dataset import Dataset
from pidnet_deploy.data.labels import LabelReader
from pidnet_deploy.data.options import DataOptions
from pidnet_deploy.data.reader import EmptySplitError, find_layout, open_split
from pidnet_deploy.data.stats import SplitStats, duplicates, scan_split

UNSPLIT = "all"  # the name of the one split of data that has none


class ClassShare(Struct, frozen=True):
    """How much of one split a class is."""

    pixels: int
    share: float  # of the labelled pixels, from 0 to 1
    images: int


class SplitSummary(Struct, frozen=True):
    """One split. Without labels, it has no classes."""

    images: int
    labelled: bool
    sizes: dict[str, int]  # the images of each HEIGHTxWIDTH, the most common first
    usual_size: Size
    classes: dict[str, ClassShare]
    void_share: float  # of all pixels
    missing_classes: list[str]


class DataSummary(Struct, frozen=True, kw_only=True):
    """File names are relative to the data set."""

    schema_version: int = 1
    data: str
    format: str  # as `--data-format` names it
    format_title: str
    classes: list[str]  # in the order of their ids
    palette: list[Colour]
    classes_from: str | None
    splits: dict[str, SplitSummary]
    duplicates: list[tuple[str, str]]  # the same image in two splits
    notes: list[str]


@dataclass(frozen=True)
class Survey:
    """Splits that have been read in full, with one set of classes."""

    splits: Sequence[Dataset]
    reader: LabelReader | None
    stats: Sequence[SplitStats]

    @classmethod
    def of(cls, splits: Sequence[Dataset], progress: bool) -> "Survey":
        """Settle the classes, and decode every file."""
        labelled = [split for split in splits if split.labelled]
        reader = LabelReader(reduce(Dataset.joined, labelled)) if labelled else None
        stats = [
            scan_split(split.samples, reader if split.labelled else None, usable_cores(), progress)
            for split in splits
        ]
        return cls(splits, reader, stats)

    def summary(self) -> DataSummary:
        """Return the figures."""
        first, reader = self.splits[0], self.reader
        names = reader.names if reader else []
        pairs = (pair for two in combinations(self.stats, 2) for pair in duplicates(*two))
        return DataSummary(
            data=printable(Path(os.path.abspath(first.root)).name),
            format=first.layout.name,
            format_title=first.layout.title if reader else "images with no labels",
            classes=names,
            palette=[*reader.classes.values()] if reader else [],
            classes_from=printable(os.path.basename(os.path.abspath(reader.source)))
            if reader
            else None,
            splits={
                printable(split.split or ("train" if self.splits[1:] else UNSPLIT)): _split_summary(
                    split, stats, names
                )
                for split, stats in zip(self.splits, self.stats, strict=True)
            },
            duplicates=[(self.relative(one), self.relative(other)) for one, other in pairs],
            notes=[*map(printable, reader.notes if reader else ())],
        )

    def relative(self, file: Path) -> str:
        """Name a file without the folders above the data set, as results are passed on."""
        root = self.splits[0].root
        return printable(str(file.relative_to(root)) if root in file.parents else file.name)


def survey(data: PathLike, options: DataOptions, progress: bool = False) -> Survey:
    """Read every split of a data set."""
    layout = find_layout(root := as_path(data, "the data"), options)
    splits = []
    for name in layout.splits:
        try:
            splits.append(open_split(root, layout, name, options))
        except EmptySplitError:
            if name == [*layout.splits][-1] and not splits:
                raise
    if {"train", "val", "trainval"} <= {split.split for split in splits}:  # which is their union
        splits = [split for split in splits if split.split != "trainval"]
    return Survey.of(splits, progress)


def _split_summary(split: Dataset, stats: SplitStats, names: Sequence[str]) -> SplitSummary:
    labelled = int(stats.pixels.sum())
    total = sum(count * math.prod(size) for size, count in stats.sizes.items())
    counts = zip(names, stats.pixels.tolist(), stats.images.tolist(), strict=False)
    classes = {name: ClassShare(n, n / max(labelled, 1), images) for name, n, images in counts}
    return SplitSummary(
        images=len(split.samples),
        labelled=split.labelled,
        sizes={format_size(size): count for size, count in stats.sizes.most_common()},
        usual_size=stats.usual_size,
        classes=classes,
        void_share=1 - labelled / total if split.labelled else 0.0,
        missing_classes=[name for name, each in classes.items() if not each.pixels],
    )
