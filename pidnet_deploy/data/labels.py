"""Translating a data set's annotations into a model's class ids."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.class_files import BACKGROUND, is_always_void
from pidnet_deploy.artifacts.classes import (
    BUILT_IN,
    Classes,
    are_numbers,
    canonical,
    table_classes,
)
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.data import jpeg_masks
from pidnet_deploy.data.dataset import Dataset, Sample
from pidnet_deploy.data.encoding import MODEL, VOID, Encoding, find_encoding
from pidnet_deploy.data.raster import Raster, describe_colour
from pidnet_deploy.data.runs import Runs
from pidnet_deploy.imaging.images import Pixels

__all__ = ["VOID", "LabelReader", "Labels", "read_sample"]
Labels = NDArray[np.int16]
_KEPT_BYTES = 2**30


class LabelReader:
    """Reads the labels of one data set, in the class ids of a model or else in the data's own."""

    def __init__(self, dataset: Dataset, model: Classes | None = None) -> None:
        model = model or BUILT_IN.get(str(dataset.options.classes).lower())
        self._dataset = dataset
        self._encoding = encoding = find_encoding(dataset, model)
        self.source = encoding.table.source  # of the classes
        self.classes = model or table_classes(encoding.table)
        targets = _model_ids(encoding, [*self.classes])
        names = dict(zip(targets, encoding.table.names, strict=True))
        # The model's classes, under the data's names where the model has none.
        self.names = [
            names.get(n, name) if name == str(n) else name for n, name in enumerate(self.classes)
        ]
        self._by_value = {k: VOID if v == VOID else targets[v] for k, v in encoding.values.items()}
        self._by_name = {canonical(row.name): VOID for row in encoding.table.void}
        self._by_name.update(zip(map(canonical, encoding.table.names), targets, strict=True))
        self._kept, self._room = dict[Sample, Runs](), _KEPT_BYTES
        self.notes = [*dataset.notes]
        if VOID in targets:
            self.notes.append(f"the model has no class {BACKGROUND}, so unlabelled pixels are void")

    def keep(self, sample: Sample, runs: Runs) -> None:
        """Keep labels in memory while there is room, so that no training step draws them again."""
        if runs.nbytes <= self._room:
            self._kept[sample], self._room = runs, self._room - runs.nbytes

    def read(self, sample: Sample) -> Labels:
        """Return each pixel's class id, or VOID where it has none."""
        if runs := self._kept.get(sample):
            return runs.labels()
        assert sample.annotation is not None
        raster, path, encoding = (
            self._dataset.decode(sample),
            sample.annotation.path,
            self._encoding,
        )
        if raster.names is not None:
            lookup = [self._id_of_name(name, path) for name in raster.names]
            return np.ascontiguousarray(np.array(lookup, np.int16).take(raster.values.T).T)
        if raster.coloured and not encoding.by_colour:
            raise PidnetError(f"{path} holds colours, and the other masks hold class ids")
        if raster.lossy:
            snapped = jpeg_masks.snap(raster, [*self._by_value], encoding.by_colour, path)
            raster = Raster(snapped, coloured=encoding.by_colour)
        present = raster.present()
        self._check_palette(raster, present, path)
        keys = raster.colours(present) if encoding.by_colour else present
        ids = np.array([self._id_of_value(key, path) for key in keys.tolist()], np.int16)
        table = np.empty(present[-1] + 1, np.int16)  # whose other entries are never touched
        table[present] = ids
        return table.take(raster.values)

    def read_pair(self, sample: Sample) -> tuple[Pixels, Labels]:
        """Return a labelled image and its class ids."""
        return sample.pixels(), self.read(sample)

    def _id_of_name(self, name: str | None, path: Path) -> int:
        if name is None or is_always_void(name):
            return VOID
        if (found := self._by_name.get(canonical(name))) is None:
            raise PidnetError(
                f"{path} has the class {name!r}, which {self.source} does not list; add it, or"
                " pass --void with its name"
            )
        return found

    def _id_of_value(self, value: int, path: Path) -> int:
        encoding = self._encoding
        if value in self._by_value or encoding.others_are_void:
            return self._by_value.get(value, VOID)
        if encoding.by_colour:
            colour = describe_colour(value)
            raise PidnetError(
                f"{path} has the colour {colour}, which is no class's in {self.source}; pass"
                f" --classes with a name,r,g,b line for each class, or --void {colour}"
            )
        ids = sorted(key for key, target in encoding.values.items() if target != VOID)
        known = (
            f"{ids[0]} to {ids[-1]}"
            if ids[-1] - ids[0] == len(ids) - 1
            else ", ".join(map(str, ids))
        )
        raise PidnetError(
            f"{path} has the id {value}, and {self.source} has ids {known}. If it marks unlabelled"
            f" pixels, pass --void {value}; otherwise pass --classes with an id,name line for each"
            " class"
            + (", or --void 0 if the ids start at 1" if value == len(ids) and not ids[0] else "")
        )

    def _check_palette(self, raster: Raster, present: NDArray[np.intp], path: Path) -> None:
        """Programs that shrink PNG files give each its own palette, whose indices are no ids."""
        if raster.palette is not None:
            for index, colour in zip(present.tolist(), raster.colours(present), strict=True):
                if self._encoding.palette.get(index, colour) != colour:
                    raise PidnetError(
                        f"{path} shows the id {index} in another colour than other masks do, so its"
                        " palette may be in another order; pass --classes with a name,r,g,b line"
                        " for each class"
                    )


def read_sample(sample: Sample, reader: LabelReader | None) -> tuple[Pixels, Labels | None]:
    """Decode an image, and with a `reader` its labels."""
    return reader.read_pair(sample) if reader else (sample.pixels(), None)


def _model_ids(encoding: Encoding, names: list[str]) -> list[int]:
    """Return the model's id for each of the data's classes."""
    table = encoding.table
    data_names, ids = table.names, {canonical(name): index for index, name in enumerate(names)}
    if encoding.added_background and len(data_names) > len(names) * are_numbers(names):
        ids.setdefault(BACKGROUND, VOID)
    own = table.source == MODEL or [*map(canonical, data_names)] == [*ids]
    if are_numbers(names) and not own:
        skipped = int(ids.get(BACKGROUND) == VOID)
        if len(names) != len(data_names) - skipped:
            raise PidnetError(
                f"the model has {len(names)} classes and {table.source} has {len(data_names)}"
            )
        return [VOID] * skipped + [*range(len(names))]
    if missing := [name for name in data_names if canonical(name) not in ids]:
        raise PidnetError(
            f"the data's classes are those of {table.source}, and the model has no class named"
            f" {', '.join(missing)}; use data with the model's classes, rename them with --classes,"
            " or leave one out with --void NAME"
        )
    return [ids[canonical(name)] for name in data_names]
