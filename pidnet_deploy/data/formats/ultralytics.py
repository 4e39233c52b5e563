"""Ultralytics' layout: `data.yaml`, with YOLO polygons in `labels` or with masks."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pidnet_deploy.artifacts.class_files import BACKGROUND, ClassTable, Row, table_of
from pidnet_deploy.core.documents import parse_yaml
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import read_text, sha256
from pidnet_deploy.core.limits import check_class_count
from pidnet_deploy.data import shapes
from pidnet_deploy.data.class_tables import find_class_table, table_of_names
from pidnet_deploy.data.dataset import SPLIT_NAMES, Layout, Listing, Sample, Split
from pidnet_deploy.data.folders import files_directly_in, files_in, subfolder
from pidnet_deploy.data.masks import pair_with_masks, relative_stem
from pidnet_deploy.data.options import Orientation
from pidnet_deploy.data.orientation import Photo
from pidnet_deploy.data.raster import Raster

_SUFFIXES = ".yaml", ".yml"
_LIMIT = 1.5  # of a coordinate, as a share of the image's side; beyond it, they are pixels


@dataclass(frozen=True)
class YoloPolygons:
    """An `Annotation`: a line for each object. With no file, the image is all background."""

    path: Path
    names: dict[int, str] = field(repr=False, hash=False)

    def decode(self, photo: Photo, orientation: Orientation | None) -> Raster:
        """Draw the polygons, smaller ones over larger ones, as Ultralytics does."""
        patches, (height, width) = [], photo.size
        for number, line in enumerate(self._text().splitlines(), 1):
            if not line.strip():
                continue
            where = f"line {number} of {self.path}"
            try:
                index, *values = map(float, line.split())
            except ValueError as error:
                raise PidnetError(f"{where} is not a class and its polygon's x y pairs") from error
            if len(values) < 6:
                raise PidnetError(f"{where} is a box or a point; export for segmentation")
            if index not in self.names:
                raise PidnetError(f"{where} has the class {index:g}, which has no name")
            if len(values) % 2 or not all(-_LIMIT <= value <= _LIMIT for value in values):
                raise PidnetError(f"{where} must have x y pairs from 0 to 1 after its class")
            corners = [value * (width, height)[n % 2] for n, value in enumerate(values)]
            patches.append(shapes.polygon_patch(self.names[int(index)], [corners], photo.size))
        return shapes.paint(shapes.smallest_last(patches), photo.size, BACKGROUND)

    def sha256(self) -> str:
        """Hash the polygons and their names."""
        return sha256(f"{self.names}{self._text()}".encode())

    def _text(self) -> str:
        return read_text(self.path) if self.path.exists() and self.path.stat().st_size else ""


def detect(root: Path) -> list[Layout]:
    """Read each YAML file that names splits. With none, look for polygons in `labels`."""
    if root.is_dir():
        files = [file for suffix in _SUFFIXES for file in files_directly_in(root, suffix)]
        files = [file for file in files if file.stem.lower() == "data"] or files
    else:
        files = [root] if root.suffix.lower() in _SUFFIXES else []
    layouts = []
    for file in files:
        settings = None
        try:
            settings = parse_yaml(read_text(file), file)
        except PidnetError:
            if file == root or file.stem.lower() == "data":
                raise
        if (
            isinstance(settings, dict)
            and settings.keys() & {"names", "nc"}
            and settings.keys() & {*SPLIT_NAMES}
        ):
            layouts.append(_described(file, settings))
    return layouts or _undescribed(root)


def _described(file: Path, settings: dict[str, Any]) -> Layout:
    """Its `download` entry, which is a script, is never run."""
    if "kpt_shape" in settings:
        raise PidnetError(f"{file} describes keypoints; export for segmentation")
    # `path` often names a folder on the machine that wrote the file.
    bases = [file.parent / str(settings.get("path") or "."), file.parent]
    sources = {}
    for name in SPLIT_NAMES:
        entries = settings.get(name) or []
        entries = [*map(str, entries)] if isinstance(entries, list) else [str(entries)]
        found = [_find(entry, bases) for entry in entries if entry not in ("null", "~")]
        if None in found and name != "test":  # Roboflow names a test split that it left out
            missing = entries[found.index(None)]
            raise PidnetError(
                f"{file} has the split {name} in {missing[:200]}, which does not exist"
            )
        if found and None not in found:
            sources[name] = [*filter(None, found)]
    if not sources:
        raise PidnetError(f"{file} names no folder of images")
    if not settings.get("names"):
        count = int(text) if (text := str(settings.get("nc"))).isdecimal() else 0
        check_class_count(count, str(file))
        settings = {"names": [*map(str, range(count))]} | {k: v for k, v in settings.items() if v}
    table = table_of(settings, file)
    masks = settings.get("masks_dir") or any(subfolder(base, "masks") for base in bases)
    if masks:
        table = _with_mapping(table, settings.get("label_mapping") or {})
    folder = "labels" if not masks else masks if isinstance(masks, str) else "masks"
    splits: dict[str | None, Split] = {
        name: Split(
            places[0], partial(_read, places=places, labels=folder, table=table, bases=bases)
        )
        for name, places in sources.items()
    }
    if masks:
        return Layout("ultralytics-masks", "Ultralytics masks", file, splits, covers=("masks",))
    return Layout("yolo", "YOLO polygons", file, splits, has_shapes=True)


def _undescribed(root: Path) -> list[Layout]:
    """Label Studio and others write `images`, `labels` and `classes.txt`."""
    images, labels = subfolder(root, "images"), subfolder(root, "labels")
    if not (images and labels and (first := next(files_in(labels, [".txt"]), None))):
        return []
    if next(files_in(labels), None):  # masks
        return []
    if not (table := find_class_table([root, labels])):
        raise PidnetError(f"{root} has YOLO labels, and no data.yaml or classes.txt to name them")
    folders = {name: folder for name in SPLIT_NAMES if (folder := subfolder(images, name))}
    splits = {
        name or None: Split(folder, partial(_read, places=[folder], labels="labels", table=table))
        for name, folder in (folders or {"": images}).items()
    }
    return [Layout("yolo", "YOLO polygons", first, splits, has_shapes=True)]


def _find(entry: str, bases: list[Path]) -> Path | None:
    """Roboflow writes `../train/images` for a folder that is beside the file."""
    entry = entry.replace("\\", "/")
    forms = [entry.removeprefix("../"), entry]
    return next((b / form for form in forms for b in bases if os.path.exists(b / form)), None)


def _with_mapping(table: ClassTable, mapping: Any) -> ClassTable:
    """Apply `label_mapping`, from a mask's value to an id. Values that it omits are their id."""
    targets: dict[int, int] = {}
    try:
        for value, target in mapping.items():
            targets[int(value)] = 255 if target in ("ignore_label", "", "null") else int(target)
    except (AttributeError, TypeError, ValueError) as error:
        raise PidnetError(f"label_mapping in {table.source} must map numbers to ids") from error
    if not targets:
        return table

    def values_of(index: int) -> tuple[int, ...]:
        return tuple(value for value, to in ({index: index} | targets).items() if to == index)

    rows = [*table.rows]
    if len(rows) == 1:
        rows = [Row(BACKGROUND, None, (0,)), rows[0]._replace(ids=(1,))]
    rows = [row._replace(ids=values_of(row.ids[0] if row.ids else n)) for n, row in enumerate(rows)]
    return ClassTable(table.source, tuple(rows), (*table.void, Row("void", None, values_of(255))))


def _read(
    _: Path, places: list[Path], labels: str, table: ClassTable, bases: list[Path] | None = None
) -> Listing:
    by_folder: dict[Path, list[Path]] = {}
    for place in places:
        if place.is_dir():
            by_folder[place] = [*files_in(place)]
            continue
        for line in filter(None, map(str.strip, read_text(place).splitlines())):
            # CVAT starts each line with `data/`.
            forms = line, line.removeprefix("data/")
            found = (_find(form, [place.parent, *(bases or [])]) for form in forms)
            if not (image := next(filter(None, found), None)):
                raise PidnetError(f"{place} lists {line[:200]}, which does not exist")
            by_folder.setdefault(image.parent, []).append(image)
    if labels != "labels":
        pairs = ((folder, _beside(folder, labels), images) for folder, images in by_folder.items())
        return Listing([sample for each in pairs for sample in _with_masks(*each)], table)
    names = {row.ids[0] if row.ids else n: row.name for n, row in enumerate(table.rows)}
    names |= {n: "__ignore__" for row in table.void for n in row.ids or ()}
    samples, any_labels = [], False
    for folder, images in by_folder.items():
        files, source = {}, _beside(folder, labels)
        with suppress(PidnetError):
            files = {relative_stem(file, source): file for file in files_in(source, [".txt"])}
        _check_orphans(files, images, folder)
        for image in images:
            file = files.get(relative_stem(image, folder))
            any_labels |= file is not None
            samples.append(Sample(image, YoloPolygons(file or source / f"{image.stem}.txt", names)))
    if not any_labels:
        return Listing([Sample(sample.image, None) for sample in samples])
    colours = [row.colour for row in table.rows]
    return Listing(samples, table_of_names(table.names, table.source, colours))


def _check_orphans(files: dict[str, Path], images: list[Path], folder: Path) -> None:
    """An image with no file is background, unless a file with nearly its name fits no image."""
    stems = {relative_stem(image, folder): image for image in images}
    for stem in files.keys() - stems.keys():
        starts = (stem[: cut.start()] for cut in re.finditer(r"[._ -]\D", stem))
        for name in (*starts, stem.rpartition("/")[2]):
            if (image := stems.get(name)) and name not in files:
                raise PidnetError(
                    f"{files[stem]} has no image, and {image} has no label file; give both one name"
                )


def _with_masks(folder: Path, masks: Path, images: list[Path]) -> list[Sample]:
    if not masks.is_dir():  # such as a test split
        return [Sample(image, None) for image in images]
    return pair_with_masks(folder, masks, images)


def _beside(folder: Path, name: str) -> Path:
    """Replace the last `images` in a path. Without one, the labels are among the images."""
    parts = [part.lower() for part in folder.parts]
    if "images" not in parts:
        return folder
    index = len(parts) - 1 - parts[::-1].index("images")
    parent = Path(*folder.parts[:index])
    return (subfolder(parent, name) or parent / name).joinpath(*folder.parts[index + 1 :])
