"""COCO's JSON, with polygons and RLE masks, as CVAT, Roboflow and many other tools export it."""

import mmap
import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PureWindowsPath

from msgspec import Raw, Struct

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.artifacts.class_files import BACKGROUND, plain_name
from pidnet_deploy.core.documents import parse_json
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import read_bytes, sha256
from pidnet_deploy.core.limits import MAX_ANNOTATION_BYTES
from pidnet_deploy.data import shapes
from pidnet_deploy.data.class_tables import table_of_names
from pidnet_deploy.data.dataset import SPLIT_NAMES, Layout, Listing, Sample, Split, split_name
from pidnet_deploy.data.folders import files_directly_in, subfolder
from pidnet_deploy.data.options import Orientation
from pidnet_deploy.data.orientation import Photo
from pidnet_deploy.data.raster import Raster

_MOST_FILES = 64  # in a folder; more are another format's, one for each image
_OTHER_TASKS = re.compile(r"(captions|person_keypoints|panoptic|image_info|labels)_")
_KEYS = b'"images"', b'"categories"', b'"annotations"'
_Id = int | str


class _Image(Struct, gc=False):
    id: _Id
    file_name: str
    width: int | None = None
    height: int | None = None


class _Category(Struct, gc=False):
    id: _Id
    name: str
    supercategory: str | None = None


class _Object(Struct, gc=False):
    """Its shapes stay unparsed until they are drawn: as floats, they would not fit in memory."""

    image_id: _Id
    category_id: _Id
    segmentation: Raw = Raw(b"[]")
    bbox: Raw = Raw(b"[]")

    @property
    def is_box(self) -> bool:
        return len(self.segmentation) < 64 and not re.search(rb"\d", bytes(self.segmentation))


class _File(Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Object]


class _RunLengths(Struct):
    counts: list[int] | str
    size: tuple[int, int]


@dataclass(frozen=True, eq=False)
class CocoObjects:
    """An `Annotation`: one image's objects. A crowd is its class, as CVAT marks every mask so."""

    path: Path
    size: Size | None  # as the file states it
    objects: list[_Object] = field(repr=False)
    names: dict[_Id, str] = field(repr=False)

    def decode(self, photo: Photo, orientation: Orientation | None) -> Raster:
        """Draw them. A box with no shape is void, as the object's own pixels are not known."""
        size, what = self.size or photo.size, f"the annotation in {self.path}"
        photo.check_fits(size, what)
        try:
            boxes = [self._box(each, size) for each in self.objects if each.is_box]
            drawn = [self._shape(each, size) for each in self.objects if not each.is_box]
        except shapes.ShapeError as error:
            raise PidnetError(f"in {self.path}, for {photo.path.name}: {error}") from error
        raster = shapes.paint([*boxes, *shapes.smallest_last(drawn)], size, BACKGROUND)
        return raster._replace(values=photo.fit(raster.values, what))

    def sha256(self) -> str:
        """Hash the objects."""
        parts = (
            self.names[each.category_id].encode() + bytes(each.segmentation) + bytes(each.bbox)
            for each in self.objects
        )
        return sha256(b"\n".join(parts))

    def _shape(self, each: _Object, size: Size) -> shapes.Patch:
        name, kind = self.names[each.category_id], list[list[float] | float] | _RunLengths
        shape = parse_json(bytes(each.segmentation), f"a segmentation in {self.path}", kind)
        if isinstance(shape, _RunLengths):
            if shape.size != size:
                raise shapes.ShapeError(f"an RLE mask has the size {shape.size}, and not {size}")
            return shapes.run_length_patch(name, shape.counts, size)
        polygons = [part for part in shape if isinstance(part, list)]
        polygons = polygons or [shape]
        if all(part and max(part) <= 1 and any(x % 1 for x in part) for part in polygons):
            raise shapes.ShapeError(
                "a polygon's coordinates run from 0 to 1, and COCO's are pixels"
            )
        return shapes.polygon_patch(name, polygons, size)

    def _box(self, each: _Object, size: Size) -> shapes.Patch:
        box = parse_json(bytes(each.bbox), f"a bbox in {self.path}", list[float] | None)
        if len(box or ()) != 4:
            return shapes.polygon_patch(None, [], size)
        left, top, right, bottom = box[0], box[1], box[0] + box[2], box[1] + box[3]
        return shapes.polygon_patch(
            None, [[left, top, right, top, right, bottom, left, bottom]], size
        )


def detect(root: Path) -> list[Layout]:
    """Find a file for each split: at the top, in `annotations`, or in the split's own folder."""
    if not root.is_dir():
        is_coco = root.suffix.lower() == ".json" and _is_coco(root)
        base = root.resolve().parent
        nested = base.name.lower() in ("annotations", *SPLIT_NAMES)
        return [_layout([root], base.parent if nested else root.parent)] if is_coco else []
    folders = [root, *(subfolder(root, name) for name in ("annotations", *SPLIT_NAMES))]
    listed = [files_directly_in(folder, ".json") for folder in folders if folder]
    files = [file for each in listed if len(each) <= _MOST_FILES for file in each]
    files = [file for file in files if not _OTHER_TASKS.match(file.name) and _is_coco(file)]
    files = [file for file in files if file.name.startswith("instances_")] or files
    return [_layout(files, root)] if files else []


def _layout(files: list[Path], root: Path) -> Layout:
    splits: dict[str | None, Split] = {}
    for file in files:
        subset = re.sub(r"^(instances|stuff)_", "", file.stem)
        folder = file.resolve().parent.name.lower()
        words = re.findall("[a-z]+", subset.lower())
        name = next((word for word in (*words, folder) if word in SPLIT_NAMES), None)
        name = name or (split_name(subset) if len(files) > 1 else None)
        if name in splits:
            raise PidnetError(
                f"both {splits[name].source} and {file} could be the split {name}; pass one of"
                " these files in place of the folder"
            )
        splits[name] = Split(file, partial(_read, root=root, subsets=[subset, name or subset]))
    return Layout("coco", "COCO", files[0], splits, has_shapes=True)


def _is_coco(file: Path) -> bool:
    with (
        suppress(OSError, ValueError),
        file.open("rb") as opened,
        mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        return all(data.find(key) >= 0 for key in _KEYS)
    return False


def _read(file: Path, root: Path, subsets: list[str]) -> Listing:
    content = parse_json(read_bytes(file, MAX_ANNOTATION_BYTES), file, _File)
    names = {category.id: plain_name(category.name.strip()) for category in content.categories}
    objects: dict[_Id, list[_Object]] = defaultdict(list)
    for each in content.annotations:
        objects[each.image_id].append(each)
    used, ids = {each.category_id for each in content.annotations}, {i.id for i in content.images}
    if unknown := used - names.keys():
        raise PidnetError(f"{file} uses the category_id {unknown.pop()!r}, which it does not list")
    if unknown := objects.keys() - ids:
        raise PidnetError(
            f"{file} annotates the image_id {unknown.pop()!r}, which it does not list"
        )
    if len(ids) < len(content.images):
        raise PidnetError(f"{file} gives two images the same id")
    if not content.images:
        return Listing([])

    paths = _find_images(file, root, subsets, [image.file_name for image in content.images])
    samples = []
    for image, path in zip(content.images, paths, strict=True):
        size = (image.height, image.width) if image.height and image.width else None
        samples.append(Sample(path, CocoObjects(file, size, objects[image.id], names)))
    notes = []
    if boxes := sum(each.is_box for each in content.annotations):
        notes.append(f"objects in {file.name} that have only a box, which is read as void: {boxes}")
    # Roboflow lists its project as a category, of which all the others are children.
    parents = {category.supercategory for category in content.categories}
    classes = [
        names[category.id]
        for category in sorted(content.categories, key=lambda each: str(each.id).zfill(20))
        if category.id in used or category.name not in parents or category.supercategory != "none"
    ]
    return Listing(
        sorted(samples, key=lambda each: each.image), table_of_names(classes, file), notes
    )


def _find_images(file: Path, root: Path, subsets: list[str], names: list[str]) -> list[Path]:
    """Try the usual folders. Some tools write the paths that the files had on another machine."""
    places = [place for subset in subsets for place in (f"images/{subset}", subset)]
    places += ["images", "data", "JPEGImages"]
    folders = [file.parent, subfolder(file.parent, "images"), *(subfolder(root, p) for p in places)]
    relative = [name.replace("\\", "/") for name in names]
    for forms in (relative, [PureWindowsPath(name).name for name in names]):
        for folder in filter(None, [*folders, root]):
            if any(os.path.isfile(folder / name) for name in forms[:8]):
                paths = [folder / name for name in forms]
                if missing := next((path for path in paths if not os.path.isfile(path)), None):
                    raise PidnetError(f"{file} lists {missing}, which does not exist")
                return paths
    raise PidnetError(
        f"{file} lists {names[0][:200]}, which is neither beside it nor in {root / 'images'};"
        " export the images too"
    )
