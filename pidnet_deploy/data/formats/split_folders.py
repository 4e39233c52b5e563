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


def find_splits(root: Path) -> dict[str | None, Split]:
    """Find each split's folders. Prefer a pattern with masks, and then the deepest folder."""
    splits: dict[str | None, Split] = {}
    for name in SPLIT_NAMES:
        matches = [
            (images, mask_folder(root, mask_pattern.replace("*", name)))
            for image_pattern, mask_pattern in _PATTERNS
            if (images := subfolder(root, image_pattern.replace("*", name)))
        ]
        if matches:
            best = max(matches, key=lambda pair: (pair[1] is not None, len(str(pair[0]))))
            splits[name] = folder_split(*best)
    images = subfolder(root, "images") if splits else None
    for other in subfolders(images) if images else ():  # such as `eval`
        found = (mask_folder(root, f"{masks}/{other.name}") for masks in MASK_FOLDERS)
        splits.setdefault(other.name.lower(), folder_split(other, next(filter(None, found), None)))
    for other in subfolders(root) if splits else ():
        found = (mask_folder(other, masks) for masks in MASK_FOLDERS)
        if (inside := subfolder(other, "images")) and (masks := next(filter(None, found), None)):
            splits.setdefault(other.name.lower(), folder_split(inside, masks))
    return splits
