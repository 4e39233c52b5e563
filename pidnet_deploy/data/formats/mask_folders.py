"""Images and their masks, paired by the authors' lists, by their folders, or by their names."""

from functools import partial
from pathlib import Path

from pidnet_deploy.core.files import read_text
from pidnet_deploy.data.dataset import SPLIT_NAMES, Layout, Split, split_name
from pidnet_deploy.data.folders import files_directly_in, files_in, files_named, subfolder
from pidnet_deploy.data.formats import list_files, one_folder, pascal_voc, split_folders
from pidnet_deploy.data.masks import relative_stem


def detect(root: Path) -> list[Layout]:
    """Every path matches, if only as unlabelled images. A list wins over its split's folders."""
    lists = list_files.find_splits(root)
    splits = split_folders.find_splits(root) | lists or one_folder.find_splits(root)
    evidence = next((split.source for split in lists.values()), None)
    for split in () if evidence else splits.values():
        if evidence := one_folder.first_mask(split):
            break
    if evidence and evidence.is_dir() and None in splits:  # mmsegmentation's may be listed
        images, folder = splits[None].source, subfolder(root, "splits")
        files = files_directly_in(folder, ".txt") if folder else _lists_of(images, root)
        read = partial(pascal_voc.read_list, folder=images, masks=evidence)
        splits = {split_name(file.stem): Split(file, read) for file in files} or splits
    title = "lists of images and masks" if lists else "images and masks" if evidence else "images"
    return [Layout("masks", title, evidence or root, splits, labelled=bool(evidence))]


def _lists_of(images: Path, root: Path) -> list[Path]:
    """Find files such as train.txt, if their lines are these images' names without a suffix."""
    files = files_named(root, [f"{name}.txt" for name in SPLIT_NAMES])
    stems = {relative_stem(image, images) for image in files_in(images)} if files else set()
    lines = (read_text(file).casefold().splitlines() for file in files if file.stat().st_size)
    return files if any(stems.intersection(map(str.strip, each)) for each in lines) else []
