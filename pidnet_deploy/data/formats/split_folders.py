"""A folder of images and a folder of masks for each split, as in Cityscapes and CamVid."""

from pathlib import Path

from pidnet_deploy.data.dataset import SPLIT_NAMES, Split
from pidnet_deploy.data.folders import subfolder, subfolders
from pidnet_deploy.data.formats.one_folder import MASK_FOLDERS, folder_split, mask_folder

_PATTERNS = (  # of the images and of the masks; * stands for the split's name
    ("leftImg8bit/*", "gtFine/*"),
    ("*", "*annot"),
    ("*", "*_labels"),
    ("img_dir/*", "ann_dir/*"),
    *(
        pair
        for masks in MASK_FOLDERS
        for pair in (("images/*", f"{masks}/*"), ("*/images", f"*/{masks}"))
    ),
)
_IMAGES = {images for images, _ in _PATTERNS}


def find_splits(root: Path) -> dict[str | None, Split]:
    """Find each split's folders. Prefer a pattern with masks, and then the deepest folder."""
    splits: dict[str | None, Split] = {}
    if not any(subfolder(root, x.replace("*", name)) for x in _IMAGES for name in SPLIT_NAMES):
        return splits
    for name in dict.fromkeys([*SPLIT_NAMES, *_other_names(root)]):
        matches = [
            (images, mask_folder(root, mask_pattern.replace("*", name)))
            for image_pattern, mask_pattern in _PATTERNS
            if (images := subfolder(root, image_pattern.replace("*", name)))
        ]
        if matches:
            best = max(matches, key=lambda pair: (pair[1] is not None, len(str(pair[0]))))
            splits[name] = folder_split(*best)
    return splits


def _other_names(root: Path) -> list[str]:
    """Name the folders, such as `eval`, that stand where a split's images would."""
    images = subfolder(root, "images")
    beside = (each for each in subfolders(root) if subfolder(each, "images"))
    return [each.name.lower() for each in (*(subfolders(images) if images else ()), *beside)]
