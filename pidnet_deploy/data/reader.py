"""The one reader: it detects a data set's format, and opens one of its splits."""

from dataclasses import replace
from pathlib import Path

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, as_path
from pidnet_deploy.data.dataset import SPLIT_NAMES, Dataset, Split
from pidnet_deploy.data.formats import image_folder, list_files, pascal_voc, split_folders
from pidnet_deploy.data.masks import looks_like_a_mask
from pidnet_deploy.imaging.images import SUFFIXES

HELD_OUT = "held out"  # the split that is taken from the training images, where there is no other
# To add a format, add its module here. Where two find the same split, the earlier one wins.
_FORMATS = (list_files, pascal_voc, split_folders)


def find_splits(root: Path) -> dict[str | None, Split]:
    """Return a data set's splits by name. The name is None where the data is not split."""
    splits: dict[str | None, Split] = {}
    for module in _FORMATS:
        splits = module.find_splits(root) | splits
    in_order: dict[str | None, Split] = {n: splits[n] for n in SPLIT_NAMES if n in splits}
    return in_order | splits or image_folder.find_splits(root)


def open_dataset(path: PathLike | Dataset, split: str | None = None, usual: str = "val") -> Dataset:
    """Open a data set, a list file, a folder of images or one image.

    With no `split`, this opens the only one, or else the one whose name starts with `usual`.
    """
    if isinstance(path, Dataset):
        return path
    root = as_path(path, "the data")
    if not root.exists():
        raise PidnetError(f"{root} does not exist")
    splits = find_splits(root)
    names = [name for name in splits if name]
    if split is None and len(splits) == 1:
        [split] = splits
    elif split is None:
        split = min((name for name in names if name.startswith(usual)), key=len, default=usual)
    if split not in splits:
        advice = f"choose with --split from {', '.join(names)}" if names else "leave --split out"
        raise PidnetError(f"{root} has no split named {split!r}; {advice}")
    source, list_samples = splits[split]
    if not (samples := list_samples(source)):
        raise PidnetError(f"{source} holds no images ({', '.join(sorted(SUFFIXES))})")
    return Dataset(root, split, tuple(samples))


def open_calibration(calib: PathLike | Dataset | None, precision: str | None) -> Dataset | None:
    """Return the images that INT8 is calibrated on, and None for any other precision."""
    if (precision == "int8") != (calib is not None):
        raise PidnetError(
            "--int8 and --calib FOLDER go together: INT8 is calibrated on your images"
        )
    dataset = None if calib is None else open_dataset(calib, usual="train")
    if dataset:
        refuse_masks(dataset, "calibrate on the images themselves")
    return dataset


def refuse_masks(dataset: Dataset, advice: str) -> None:
    """Refuse a folder of masks that was given in place of the photos."""
    if all(looks_like_a_mask(sample.image) for sample in dataset.samples[:8]):
        raise PidnetError(f"{dataset.root} holds masks of class ids; {advice}")


def training_splits(root: Path, *, need_labels: bool = True) -> tuple[Dataset, Dataset]:
    """Return the training and validation sets. With only one split, its last tenth is held out."""
    train = open_dataset(root, usual="train")
    if need_labels and not train.labelled:
        raise PidnetError(f"{root} has images but no masks; docs/train.md lists the layouts")
    if any(name and name.startswith("val") and name != train.split for name in find_splits(root)):
        validation = open_dataset(root, usual="val")
        if need_labels and not validation.labelled:
            raise PidnetError(f"the split {validation.split} of {root} has no masks")
        return train, validation
    if len(train.samples) < 2:
        raise PidnetError(f"{root} has one image; training needs another to validate on")
    # One block: neighbouring video frames are so alike that a random share would inflate the score.
    cut = -max(len(train.samples) // 10, 1)
    held_out = replace(train, split=HELD_OUT, samples=train.samples[cut:])
    return train.subset(train.samples[:cut]), held_out
