"""Pascal VOC, with its lists or without, as CVAT's mask export and PASCAL Context also use it."""

from functools import partial
from pathlib import Path

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import read_text
from pidnet_deploy.data.dataset import Layout, Listing, Split, left_out, split_name
from pidnet_deploy.data.folders import files_in, subfolder
from pidnet_deploy.data.masks import masks_by_stem, pair_with_masks, relative_stem

_FOLDERS = (  # of the lists, and of the masks
    ("SegmentationContext", "SegmentationClassContext"),
    ("Segmentation", "SegmentationClass"),
)


def detect(root: Path) -> list[Layout]:
    """Find the folder of masks, and the lists of its splits. PASCAL Context's take precedence."""
    for list_folder, mask_folder in _FOLDERS:
        if masks := subfolder(root, mask_folder):
            images = subfolder(root, "JPEGImages") or subfolder(root, "images")
            if images is None:
                raise PidnetError(f"{root} has masks and no JPEGImages; export the images too")
            lists = subfolder(root, f"ImageSets/{list_folder}")
            read = partial(read_list, folder=images, masks=masks)
            files = files_in(lists, [".txt"]) if lists else ()
            splits = {split_name(file.stem): Split(file, read) for file in files}
            splits = splits or {None: Split(images, partial(_with_masks, masks=masks))}
            return [Layout("voc", "Pascal VOC masks", masks, splits, covers=("masks",))]
    return []


def read_list(file: Path, folder: Path, masks: Path) -> Listing:
    """Pair the images that a file lists, without their suffixes, with their masks."""
    images = {relative_stem(image, folder): image for image in files_in(folder)}
    lines = (line.strip(' \t\xa0"').replace("\\", "/") for line in read_text(file).splitlines())
    names = [*filter(None, lines)]
    if missing := [name for name in names if name.casefold() not in images]:
        raise PidnetError(f"{file} lists {missing[0][:80]}, which is not in {folder}")
    return Listing(pair_with_masks(folder, masks, [images[name.casefold()] for name in names]))


def _with_masks(folder: Path, masks: Path) -> Listing:
    """VOC keeps the images of all its tasks in one folder, so only some have masks."""
    stems, images = masks_by_stem(masks), [*files_in(folder)]
    labelled = [image for image in images if relative_stem(image, folder) in stems] or images
    notes = left_out(sorted({*images} - {*labelled}), "no mask")
    return Listing(pair_with_masks(folder, masks, labelled), notes=notes)
