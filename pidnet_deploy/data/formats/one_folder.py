"""Data with no splits: one image, or one folder, whose masks may be among or beside its images."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.data.dataset import Listing, Sample, Split
from pidnet_deploy.data.folders import files_in, subfolder
from pidnet_deploy.data.masks import MaskFile, looks_like_a_mask, pair_with_masks

IMAGE_FOLDERS = ("images", "img_dir", "imgs", "image", "img", "JPEGImages")
MASK_FOLDERS = ("masks", "labels", "annotations", "ann_dir", "mask", "gt")
_MASK_SUFFIX = re.compile(r"[_.\- ](masks?|labels?|gt|seg|annot|annotation)$", re.IGNORECASE)
_SEARCHED_FILES = 200  # for a first mask among the photos


def find_splits(root: Path) -> dict[str | None, Split]:
    """Return the one split. Every path matches, so this is tried last."""
    if not root.is_dir():
        return {None: Split(root, _one_image)}
    images = next(filter(None, (subfolder(root, name) for name in IMAGE_FOLDERS)), None)
    for name in MASK_FOLDERS:
        if images and (masks := mask_folder(root, name)):
            return {None: folder_split(images, masks)}
    here = root.resolve()
    for ending in ("annot", "_labels"):  # the user named one split's folder, such as camvid/val
        if masks := mask_folder(here.parent, here.name + ending):
            return {here.name: folder_split(root, masks)}
    return {None: folder_split(root, None)}


def mask_folder(root: Path, relative: str) -> Path | None:
    """Find a folder that holds image files. One of that name may hold text or JSON instead."""
    folder = subfolder(root, relative)
    return folder if folder and any(files_in(folder)) else None


@dataclass(frozen=True)
class _Pairing:
    masks: Path | None

    def __call__(self, images: Path) -> Listing:
        return Listing(
            pair_with_masks(images, self.masks) if self.masks else _pair_by_suffix(images)
        )


def folder_split(images: Path, masks: Path | None) -> Split:
    """Return the split in a folder of images. With no folder of masks, they may be among them."""
    return Split(images, _Pairing(masks))


def first_mask(split: Split) -> Path | None:
    """Return a split's folder of masks, or else a mask that lies among its photos."""
    if not isinstance(split.list_samples, _Pairing):
        return None
    if split.list_samples.masks:
        return split.list_samples.masks
    files = [*islice(files_in(split.source), _SEARCHED_FILES)]
    return next((file for file in files if _MASK_SUFFIX.search(file.stem)), None)


def _one_image(image: Path) -> Listing:
    return Listing([Sample(image, None)])


def _pair_by_suffix(folder: Path) -> list[Sample]:
    """Pair photos with masks named like `NAME_mask.png`. A mask is never taken for a photo."""
    files = [*files_in(folder)]
    by_stem, by_folder_and_stem = defaultdict(list), defaultdict(list)
    for file in files:
        by_stem[file.stem.casefold()].append(file)
        by_folder_and_stem[file.parent, file.stem.casefold()].append(file)
    mask_of: dict[Path, Path] = {}
    for file in files:
        stem = _MASK_SUFFIX.sub("", file.stem).casefold()
        if stem != file.stem.casefold() and stem in by_stem:
            photo, *others = by_folder_and_stem.get((file.parent, stem)) or by_stem[stem]
            if others:
                raise PidnetError(f"{file} could be the mask of {photo} or of {others[0]}")
            if mask_of.setdefault(photo, file) != file:
                raise PidnetError(f"both {mask_of[photo]} and {file} could be one image's mask")
    for stem, namesakes in by_stem.items():
        if len(namesakes) > 1 and not _MASK_SUFFIX.search(stem):
            _refuse_mask_without_suffix(namesakes[:4])

    masks = {*mask_of.values()}
    photos = [file for file in files if file not in masks]
    if masks and (unpaired := next((photo for photo in photos if photo not in mask_of), None)):
        lacks = "photo" if _MASK_SUFFIX.search(unpaired.stem) else "mask"
        raise PidnetError(f"{unpaired} has no {lacks}, unlike the others, such as {min(masks)}")
    return [Sample(photo, MaskFile(mask_of[photo]) if masks else None) for photo in photos]


def _refuse_mask_without_suffix(namesakes: list[Path]) -> None:
    by_kind = {"mask" if looks_like_a_mask(file) else "photo": file for file in namesakes}
    if (mask := by_kind.get("mask")) and (photo := by_kind.get("photo")):
        raise PidnetError(
            f"{mask} looks like a mask of {photo}. If it is its label, name it"
            f" {mask.stem}_mask.png; if not, keep it outside the data"
        )
