"""labelme: a JSON file of shapes for each image, drawn as labelme itself draws them."""

import base64
import io
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np
from msgspec import Struct
from PIL import Image, ImageDraw

from pidnet_deploy.artifacts.class_files import BACKGROUND, plain_name
from pidnet_deploy.core.documents import parse_json
from pidnet_deploy.core.errors import PidnetError, summary
from pidnet_deploy.core.files import read_bytes, sha256
from pidnet_deploy.core.limits import MAX_ANNOTATION_BYTES, MAX_CLASSES
from pidnet_deploy.data.class_tables import find_class_table, merged, table_of_names
from pidnet_deploy.data.dataset import SPLIT_NAMES, Layout, Listing, Sample, Split, left_out
from pidnet_deploy.data.folders import files_in, subfolder
from pidnet_deploy.data.options import Orientation
from pidnet_deploy.data.orientation import Photo
from pidnet_deploy.data.raster import Raster

_LINE_WIDTH, _POINT_RADIUS = 10, 5  # in pixels
_TRIED = 8  # JSON files, before a folder is taken not to be labelme's


class _Label(Struct):
    label: str


class _Shape(_Label):
    points: list[tuple[float, float]]
    shape_type: str | None = None
    mask: str | None = None  # a PNG in base64, which fills the box between the points


class _Header(Struct, rename="camel"):
    shapes: Sequence[_Label]
    image_path: str


class _File(_Header, rename="camel"):
    shapes: Sequence[_Shape]
    image_height: int | None = None
    image_width: int | None = None


@dataclass(frozen=True)
class LabelmeFile:
    """An `Annotation`. Later shapes cover earlier ones, so a `_background_` shape makes a hole."""

    path: Path

    def decode(self, photo: Photo, orientation: Orientation | None) -> Raster:
        """Draw the shapes."""
        content = parse_json(read_bytes(self.path, MAX_ANNOTATION_BYTES), self.path, _File)
        size = content.image_height or photo.size[0], content.image_width or photo.size[1]
        photo.check_fits(size, what := f"the annotation {self.path}")
        names = [*dict.fromkeys([BACKGROUND, *(shape.label.strip() for shape in content.shapes)])]
        canvas = Image.new("L" if len(names) <= MAX_CLASSES else "I", size[::-1])
        for shape in content.shapes:
            try:
                _draw(canvas, shape, names.index(shape.label.strip()))
            except (ValueError, TypeError, OSError, OverflowError) as error:
                kind = f"{shape.shape_type or 'polygon'} {shape.label!r}"
                raise PidnetError(
                    f"cannot draw the {kind} of {self.path}: {summary(error)}"
                ) from error
        return Raster(photo.fit(np.asarray(canvas), what), names=names)

    def sha256(self) -> str:
        """Hash the file."""
        return sha256(read_bytes(self.path, MAX_ANNOTATION_BYTES))


def _draw(canvas: Image.Image, shape: _Shape, value: int) -> None:
    draw, points = ImageDraw.Draw(canvas), shape.points
    match shape.shape_type:
        case None | "polygon" | "oriented_rectangle":
            if len(points) > 2:
                draw.polygon(points, value, value)
        case "rectangle":
            columns, rows = zip(*points, strict=True)
            draw.rectangle((min(columns), min(rows), max(columns), max(rows)), value, value)
        case "circle" | "point":
            (x, y), *rest = points
            radius = math.dist((x, y), rest[0]) if rest else _POINT_RADIUS
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), value, value)
        case "line" | "linestrip":
            draw.line(points, value, _LINE_WIDTH, joint="curve")
        case "mask":
            with Image.open(io.BytesIO(base64.b64decode(shape.mask or "")), formats=["PNG"]) as png:
                inside = Image.fromarray(np.asarray(png.convert("L")) > 0)
            (left, top), *_ = points
            canvas.paste(value, (round(left), round(top)), inside)
        case _:
            raise ValueError("that is no shape of labelme's")


def detect(root: Path) -> list[Layout]:
    """Find the JSON files, in a folder for each split or anywhere below the top."""
    if not root.is_dir():
        return []
    folders = {name: folder for name in SPLIT_NAMES if (folder := subfolder(root, name))}
    found = {name: (folder, _first_file(folder)) for name, folder in folders.items()}
    if not any(first for _, first in found.values()):
        found = {"": (root, _first_file(root))}
    if not (firsts := [first for _, first in found.values() if first]):
        return []
    splits = {
        name or None: Split(folder, _read) for name, (folder, first) in found.items() if first
    }
    return [Layout("labelme", "labelme", firsts[0], splits, has_shapes=True)]


def _first_file(folder: Path) -> Path | None:
    files = zip(files_in(folder, [".json"]), range(_TRIED), strict=False)
    return next((file for file, _ in files if _is_labelme(file)), None)


def _is_labelme(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as opened:
        start = opened.read(2**16)
        return b'"shapes"' in start and (b'"imagePath"' in start or b'"points"' in start)
    return False


def _read(folder: Path) -> Listing:
    images, samples, names = [*files_in(folder)], [], set[str]()
    beside = {(image.parent, image.stem.casefold()): image for image in images}
    by_name = {image.name.casefold(): image for image in images}
    for file in files_in(folder, [".json"]):
        image = beside.get((file.parent, file.stem.casefold()))
        if not (image or _is_labelme(file)):
            continue
        header = parse_json(read_bytes(file, MAX_ANNOTATION_BYTES), file, _Header)
        names.update(plain_name(shape.label.strip()) for shape in header.shapes)
        stated = Path(os.path.normpath(file.parent / header.image_path.replace("\\", "/")))
        if image is None and os.path.isfile(stated):
            image = stated
        if not (image := image or by_name.get(PureWindowsPath(header.image_path).name.casefold())):
            raise PidnetError(f"the image of {file}, {header.image_path[:200]}, is not beside it")
        samples.append(Sample(image, LabelmeFile(file)))
    table = table_of_names(sorted(names - {BACKGROUND}), folder)
    if listed := find_class_table(
        [folder, folder.parent][: 1 + (folder.name.lower() in SPLIT_NAMES)]
    ):
        table = merged(listed, table)
    # labelme saves no file for an image that was not opened, so its pixels are not background.
    return Listing(
        samples, table, left_out(sorted({*images} - {s.image for s in samples}), "no JSON")
    )
