"""The one reader: it detects a data set's format, and opens one of its splits."""

from dataclasses import replace
from pathlib import Path

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, as_path
from pidnet_deploy.data.class_tables import completed, find_class_table, with_stated_order
from pidnet_deploy.data.dataset import SPLIT_NAMES, Dataset, Layout, Split
from pidnet_deploy.data.formats import coco, labelme, mask_folders, pascal_voc, ultralytics
from pidnet_deploy.data.masks import looks_like_a_mask
from pidnet_deploy.data.options import DataOptions, FormatName
from pidnet_deploy.imaging.images import SUFFIXES

HELD_OUT = "held out"  # the split that is taken from the training images, where there is no other
_FORMATS = (coco, labelme, ultralytics, pascal_voc, mask_folders)  # to add one, add its module
_NO_OPTIONS = DataOptions()


class EmptySplitError(PidnetError):
    """A split has no images. Tools export such splits."""


class TwoFormatsError(PidnetError):
    """A folder holds labels in two formats."""

    first: FormatName


def find_layout(root: Path, options: DataOptions = _NO_OPTIONS) -> Layout:
    """Detect the format. Where none finds labels, the result is the folders of images."""
    if not root.exists():
        raise PidnetError(f"{root} does not exist")
    found = [layout for module in _FORMATS for layout in module.detect(root)]
    labelled = [layout for layout in found if layout.labelled]
    if options.data_format:
        if not (chosen := [layout for layout in found if layout.name == options.data_format]):
            looks = f"; it is {labelled[0].describe()}" if labelled else ""
            raise PidnetError(f"{root} is not in the format {options.data_format}{looks}")
        labelled = chosen
    else:
        covered = {name for layout in labelled for name in layout.covers}
        labelled = [layout for layout in labelled if layout.name not in covered]
    if len(labelled) > 1:
        first, second = labelled[:2]
        advice = f"choose with --data-format {first.name} or {second.name}"
        error = TwoFormatsError(
            f"{root} is both {first.describe()} and {second.describe()};"
            f" {'pass the file of the one to use' if first.name == second.name else advice}"
        )
        error.first = first.name
        raise error
    layout = (labelled or found)[0]
    usual: dict[str | None, Split] = {
        n: layout.splits[n] for n in SPLIT_NAMES if n in layout.splits
    }
    return replace(layout, splits=usual | layout.splits)


def open_dataset(
    path: PathLike | Dataset,
    split: str | None = None,
    usual: str = "val",
    options: DataOptions = _NO_OPTIONS,
) -> Dataset:
    """Open a data set, its annotation file, a folder of images or one image.

    With no `split`, this opens the only one, or else the one whose name starts with `usual`.
    """
    if isinstance(path, Dataset):
        return path
    layout = find_layout(root := as_path(path, "the data"), options)
    if split == HELD_OUT:
        return training_splits(root, options, need_labels=False)[1]
    names = [name for name in layout.splits if name]
    if split is None and len(layout.splits) == 1:
        [split] = layout.splits
    elif split is None:
        split = min((name for name in names if name.startswith(usual)), key=len, default=usual)
    if split not in layout.splits:
        advice = f"choose with --split from {', '.join(names)}" if names else "leave --split out"
        raise PidnetError(f"{root} has no split named {split!r}; {advice}")
    return open_split(root, layout, split, options)


def open_split(root: Path, layout: Layout, split: str | None, options: DataOptions) -> Dataset:
    """List one split's samples, and settle its classes as far as they are stated."""
    source, list_samples = layout.splits[split]
    samples, own, notes = list_samples(source)
    if not samples:
        raise EmptySplitError(f"{source} holds no images ({', '.join(sorted(SUFFIXES))})")
    table = None
    if samples[0].annotation:
        stated = options.table
        complete = stated and (stated.has_ids or stated.rows[0].colour)
        if own is None and not complete:
            folders = [source, source.parent] if source != root else []
            inside = (folder for folder in folders if folder.is_relative_to(root))
            named_split = [root.resolve().parent] if root.resolve().name in SPLIT_NAMES else []
            try:
                own = find_class_table([*inside, root, *named_split])
            except PidnetError:
                if not stated:  # which settles it
                    raise
        if stated and own:
            table = (with_stated_order if layout.has_shapes else completed)(stated, own)
        table = table or stated or own
    if options.bits:
        samples = [sample._replace(bits=options.bits) for sample in samples]
    return Dataset(root, split, tuple(samples), layout, options, table, tuple(notes))


def open_calibration(
    calib: PathLike | Dataset | None, precision: str | None, bits: int | None
) -> Dataset | None:
    """Return the images that INT8 is calibrated on, and None for any other precision."""
    if (precision == "int8") != (calib is not None):
        raise PidnetError(
            "--int8 and --calib FOLDER go together: INT8 is calibrated on your images"
        )
    if calib is None:
        return None
    try:
        dataset = open_dataset(calib, usual="train", options=DataOptions(bits=bits))
    except TwoFormatsError as error:  # calibration needs only the images
        options = DataOptions(data_format=error.first, bits=bits)
        dataset = open_dataset(calib, usual="train", options=options).without_labels()
    refuse_masks(dataset, "calibrate on the images themselves")
    return dataset


def refuse_masks(dataset: Dataset, advice: str) -> None:
    """Refuse a folder of masks that was given in place of the photos."""
    if all(looks_like_a_mask(sample.image) for sample in dataset.samples[:8]):
        raise PidnetError(f"{dataset.root} holds masks of class ids; {advice}")


def training_splits(
    root: Path, options: DataOptions = _NO_OPTIONS, *, need_labels: bool = True
) -> tuple[Dataset, Dataset]:
    """Return the training and validation sets. With only one split, its last tenth is held out."""
    train = open_dataset(root, usual="train", options=options)
    if need_labels and not train.labelled:
        raise PidnetError(f"{root} has images but no labels; docs/data.md lists the formats")
    names = [name for name in train.layout.splits if name and name != train.split]
    if name := min((name for name in names if name.startswith("val")), key=len, default=None):
        validation = open_split(root, train.layout, name, options)
        if need_labels and not validation.labelled:
            raise PidnetError(f"the split {validation.split} of {root} has no labels")
        return train, validation
    if len(train.samples) < 2:
        raise PidnetError(f"{root} has one image; training needs another to validate on")
    # One block: neighbouring video frames are so alike that a random share would inflate the score.
    cut = -max(len(train.samples) // 10, 1)
    held_out = replace(train, split=HELD_OUT, samples=train.samples[cut:])
    return train.subset(train.samples[:cut]), held_out
