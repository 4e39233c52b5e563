"""Images and their masks, paired by the authors' lists, by their folders, or by their names."""

from functools import partial
from pathlib import Path

from pidnet_deploy.data.dataset import Layout, Split, split_name
from pidnet_deploy.data.folders import files_directly_in, subfolder
from pidnet_deploy.data.formats import list_files, one_folder, pascal_voc, split_folders


def detect(root: Path) -> list[Layout]:
    """Every path matches, if only as unlabelled images. A list wins over its split's folders."""
    lists = list_files.find_splits(root)
    splits = split_folders.find_splits(root) | lists or one_folder.find_splits(root)
    evidence = next((split.source for split in lists.values()), None)
    for split in () if evidence else splits.values():
        if evidence := one_folder.first_mask(split):
            break
    if evidence and None in splits and (listed := subfolder(root, "splits")):  # mmsegmentation's
        read = partial(pascal_voc.read_list, folder=splits[None].source, masks=evidence)
        files = files_directly_in(listed, ".txt") if evidence.is_dir() else []
        splits = {split_name(file.stem): Split(file, read) for file in files} or splits
    title = "lists of images and masks" if lists else "images and masks" if evidence else "images"
    return [Layout("masks", title, evidence or root, splits, labelled=bool(evidence))]
