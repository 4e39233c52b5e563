"""Images and their masks, paired by the authors' lists, by their folders, or by their names."""

from pathlib import Path

from pidnet_deploy.data.dataset import Layout
from pidnet_deploy.data.formats import list_files, one_folder, split_folders


def detect(root: Path) -> list[Layout]:
    """Every path matches, if only as unlabelled images. A list wins over its split's folders."""
    lists = list_files.find_splits(root)
    splits = split_folders.find_splits(root) | lists or one_folder.find_splits(root)
    evidence = next((split.source for split in lists.values()), None)
    for split in () if evidence else splits.values():
        if evidence := one_folder.first_mask(split):
            break
    title = "lists of images and masks" if lists else "images and masks" if evidence else "images"
    return [Layout("masks", title, evidence or root, splits, labelled=bool(evidence))]
