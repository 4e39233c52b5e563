"""Recognising how a data set is laid out, and pairing its images with their masks."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, as_path, printable, read_bytes, read_text, sha256
from pidnet_deploy.imaging.images import SUFFIXES, opened

SPLITS = ("train", "val", "test", "trainval", "valid", "validation", "training")
_FOLDERS = (  # images and masks, in which * stands for the split
    ("leftImg8bit/*", "gtFine/*"),
    ("*", "*annot"),
    ("*", "*_labels"),
    ("img_dir/*", "ann_dir/*"),
    *(
        pair
        for masks in ("masks", "labels", "annotations")
        for pair in (("images/*", f"{masks}/*"), ("*/images", f"*/{masks}"))
    ),
)
_PASCAL = (  # the folders of the lists and of the masks
    ("SegmentationContext", "SegmentationClassContext"),
    ("Segmentation", "SegmentationClass"),
)
_IMAGE_ENDING = re.compile(r"_leftImg8bit$")
_MASK_ENDINGS = ("_gtFine_labelIds", "_gtFine_labelTrainIds", "", "_L", "_mask")
_MASK_SUFFIX = re.compile(r"[_.\- ](masks?|labels?|gt|seg|annot|annotation)$", re.IGNORECASE)

Item = TypeVar("Item")


class Sample(NamedTuple):
    """One image, and its mask where the set has labels."""

    image: Path
    mask: Path | None


@dataclass(frozen=True)
class Dataset:
    """One split of a data set."""

    root: Path
    split: str | None
    samples: tuple[Sample, ...]

    @property
    def labelled(self) -> bool:
        """Say whether there are masks. Either every image has one, or none has."""
        return self.samples[0].mask is not None

    def joined(self, other: "Dataset") -> "Dataset":
        """Return both splits as one."""
        return Dataset(self.root, None, self.samples + other.samples)

    def describe(self) -> str:
        """Return one line for messages."""
        return self._line(str(self.root))

    def summary(self) -> str:
        """Return that line without the folders above the data, for files that users pass on."""
        return printable(self._line(os.path.basename(os.path.abspath(self.root))))

    def sha256(self) -> str:
        """Identify the images and masks by their contents and their order, wherever they are."""
        hashes = [[sha256(read_bytes(file)) for file in sample if file] for sample in self.samples]
        return sha256("\n".join(map(" ".join, hashes)).encode())

    def _line(self, name: str) -> str:
        split = f", split {self.split}" if self.split else ""
        count = len(self.samples)
        return f"{name}{split}: {count} image{'s' * (count != 1)}"


def open_dataset(path: PathLike | Dataset, split: str | None = None, usual: str = "val") -> Dataset:
    """Open a data set, a list file, a folder of images or one image.

    With no `split`, this takes the `usual` one, or the only one that there is.
    """
    if isinstance(path, Dataset):
        return path
    root = as_path(path, "the data")
    if not root.exists():
        raise PidnetError(f"{root} does not exist")
    found = find_splits(root)
    if split is None and len(found) == 1:
        [name] = found
    elif split is not None and split not in found:
        name = _missing(root, split, found)
    else:
        alike = [other for other in found if other and other.startswith(usual)]
        name = split or (min(alike, key=len) if alike else _missing(root, usual, found))
    images, masks = found[name]
    if masks and images.is_file():
        samples = _named(images, masks)
    else:
        samples = _listed(images) if images.suffix.lower() == ".lst" else _paired(images, masks)
    if not samples:
        raise PidnetError(f"{images} holds no images ({', '.join(sorted(SUFFIXES))})")
    return Dataset(root, name, tuple(samples))


def open_calibration(calib: PathLike | Dataset | None, precision: str | None) -> Dataset | None:
    """Return the images that INT8 is calibrated on, and None for any other precision."""
    if (precision == "int8") != (calib is not None):
        raise PidnetError(
            "--int8 and --calib FOLDER go together: INT8 is calibrated on your images"
        )
    dataset = None if calib is None else open_dataset(calib, usual="train")
    if dataset and all(_is_mask(sample.image) for sample in dataset.samples[:8]):
        raise PidnetError(
            f"{dataset.root} holds masks of class ids; calibrate on the images themselves"
        )
    return dataset


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Take at most so many, evenly spaced, since neighbouring frames are alike."""
    count = min(len(items), most)
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def _is_mask(file: Path) -> bool:
    with opened(file) as image:
        return image.mode in ("L", "P") and image.getcolors(40) is not None


def _missing(root: Path, split: str, found: dict[str | None, tuple[Path, Path | None]]) -> str:
    names = ", ".join(name for name in found if name)
    advice = f"choose with --split from {names}" if names else "leave --split out"
    raise PidnetError(f"{root} has no split named {split!r}; {advice}")


def find_splits(root: Path) -> dict[str | None, tuple[Path, Path | None]]:
    """Return where each split keeps its images (or their list) and its masks."""
    if not root.is_dir():
        return {None: (root, None)}
    found: dict[str | None, tuple[Path, Path | None]] = {}
    for split in SPLITS:
        for file in (root / f"{split}.lst", *sorted(root.glob(f"list/*/{split}.lst"))):
            if file.is_file() and found.setdefault(split, (file, None))[0] != file:
                raise PidnetError(f"{root} lists several data sets; pass one list, such as {file}")
        beside = root.resolve().parent / "list" / root.resolve().name / f"{split}.lst"
        if beside.is_file():
            found.setdefault(split, (beside, None))
        for lists, name in _PASCAL:
            ids, labels = root / "ImageSets" / lists / f"{split}.txt", _child(root, name)
            if labels and ids.is_file():
                found.setdefault(split, (ids, labels))
        pairs = [tuple(_child(root, part.replace("*", split)) for part in p) for p in _FOLDERS]
        # Prefer a layout with masks, and otherwise the one with the deepest image folder.
        pairs.sort(key=lambda pair: (pair[1] is None, -len(str(pair[0]))))
        for images, masks in pairs:
            if images:
                found.setdefault(split, (images, masks))
    if found:
        return found

    images = _child(root, "images")
    for name in ("masks", "labels", "annotations"):
        if images and (masks := _child(root, name)):
            return {None: (images, masks)}
    here = root.resolve()
    for ending in ("annot", "_labels"):  # one split's own image folder
        if masks := _child(here.parent, here.name + ending):
            return {here.name: (root, masks)}
    return {None: (root, None)}


def _child(folder: Path, relative: str) -> Path | None:
    """Find a folder inside another, in any letter case."""
    for name in relative.split("/"):
        match = [e for e in _entries(folder) if e.name.lower() == name.lower() and e.is_dir()]
        if not match:
            return None
        folder = folder / match[0].name
    return folder


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        visible = (e for e in os.scandir(folder) if not e.name.startswith((".", "__MACOSX")))
        return sorted(visible, key=lambda entry: entry.name)
    except OSError as error:
        raise PidnetError(f"cannot read {folder}: {error.strerror}") from error


def files_in(
    folder: Path, suffixes: Collection[str] = SUFFIXES, above: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """Yield the visible files in and below a folder, in order; by default, the images."""
    if (real := folder.resolve()) in above:  # a link that leads back up
        return
    for entry in _entries(folder):
        path = folder / entry.name
        if entry.is_dir():
            yield from files_in(path, suffixes, (*above, real))
        elif path.suffix.lower() in suffixes:
            yield path


def class_folders(root: Path) -> dict[str, list[Path]]:
    """Return the images of a set that has a folder for each class."""
    folders = {e.name: [*files_in(root / e.name)] for e in _entries(root) if e.is_dir()}
    if not any(folders.values()):
        raise PidnetError(f"{root} must hold a folder of images for each class")
    return folders


def _named(file: Path, masks: Path) -> list[Sample]:
    """Read Pascal VOC's lists, which name each image without its suffix."""
    images = _child(masks.parent, "JPEGImages") or masks.parent / "JPEGImages"
    by_stem = {image.stem: image for image in files_in(images)}
    names = [*filter(None, map(str.strip, read_text(file).splitlines()))]
    if missing := [name for name in names if name not in by_stem]:
        raise PidnetError(f"{file} lists {missing[0][:80]}, which is not in {images}")
    return _paired(images, masks, [by_stem[name] for name in names])


def _paired(images: Path, masks: Path | None, chosen: list[Path] | None = None) -> list[Sample]:
    if masks is None:
        return _in_one_folder([*files_in(images)]) if images.is_dir() else [Sample(images, None)]
    by_stem: dict[str, Path] = {}
    for mask in files_in(masks):
        stem = str(mask.relative_to(masks).with_suffix("")).casefold()
        if by_stem.setdefault(stem, mask) != mask:
            raise PidnetError(f"both {by_stem[stem]} and {mask} could be one image's mask")
    samples = []
    for image in files_in(images) if chosen is None else chosen:
        stem = _IMAGE_ENDING.sub("", str(image.relative_to(images).with_suffix("")))
        names = ((stem + ending).casefold() for ending in _MASK_ENDINGS)
        if (found := next((by_stem[name] for name in names if name in by_stem), None)) is None:
            raise PidnetError(f"{image} has no mask in {masks}")
        samples.append(Sample(image, found))
    return samples


def _in_one_folder(files: list[Path]) -> list[Sample]:
    """Pair photos with masks like `NAME_mask.png` among them. No mask may pass for a photo."""
    anywhere, in_folder = defaultdict(list), defaultdict(list)
    for file in files:
        anywhere[file.stem.casefold()].append(file)
        in_folder[file.parent, file.stem.casefold()].append(file)
    masks: dict[Path, Path] = {}
    for file in files:
        stem = _MASK_SUFFIX.sub("", file.stem).casefold()
        if stem != file.stem.casefold() and stem in anywhere:
            photo, *others = in_folder.get((file.parent, stem)) or anywhere[stem]
            if others:
                raise PidnetError(f"{file} could be the mask of {photo} or of {others[0]}")
            if masks.setdefault(photo, file) != file:
                raise PidnetError(f"both {masks[photo]} and {file} could be one image's mask")
    for stem, alike in anywhere.items():
        if alike[1:] and not _MASK_SUFFIX.search(stem):
            kinds = {_is_mask(file): file for file in alike[:4]}
            if len(kinds) == 2:
                raise PidnetError(
                    f"{kinds[True]} looks like a mask of {kinds[False]}. If it is its label, name"
                    f" it {kinds[True].stem}_mask.png; if not, keep it outside the data"
                )
    labels = {*masks.values()}
    samples = [Sample(file, masks.get(file)) for file in files if file not in labels]
    if masks and (odd := next((sample.image for sample in samples if not sample.mask), None)):
        lacks = "photo" if _MASK_SUFFIX.search(odd.stem) else "mask"
        raise PidnetError(f"{odd} has no {lacks}, unlike the others, such as {min(labels)}")
    return samples


def _listed(file: Path) -> list[Sample]:
    """Read the authors' lists: an image and perhaps its mask on each line."""
    lines = (line.strip(" \t\xa0,;").replace("\\", "/") for line in read_text(file).splitlines())
    endings = "|".join(map(re.escape, SUFFIXES))
    row = re.compile(rf'"?(.+?(?:{endings}))"?(?:[\s,;]+"?(.+?)"?)?', re.IGNORECASE)
    rows = []
    for line in filter(None, lines):
        if len(line) > 1024 or not (match := row.fullmatch(line)):
            raise PidnetError(f"{file} has a line that is not 'image mask': {line[:80]!r}")
        rows.append(match.groups())
    if not rows:
        return []
    if len({mask is None for _, mask in rows}) > 1:
        raise PidnetError(f"{file} gives a mask for some images and not for others")

    # The authors keep data/list/NAME/val.lst beside the files in data/NAME.
    here = file.resolve().parent
    roots = [file.parent, here.parent.parent / here.name, here.parent.parent, here.parent]
    root = next((root for root in roots if os.path.exists(root / rows[0][0])), file.parent)
    samples = [Sample(root / image, root / mask if mask else None) for image, mask in rows]
    for path in (path for sample in samples for path in sample if path):
        if not os.path.isfile(path):
            raise PidnetError(f"{file} lists {path}, which does not exist")
    return samples
