"""The user's images: those to train on, and those that are held out to judge by."""

from dataclasses import dataclass

from pidnet_deploy.artifacts.card import DEFAULT_SIZE, Card, Size
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, as_path, sha256
from pidnet_deploy.core.workers import usable_cores
from pidnet_deploy.data.dataset import Dataset, evenly_spaced
from pidnet_deploy.data.labels import LabelReader
from pidnet_deploy.data.options import DataOptions
from pidnet_deploy.data.reader import refuse_masks, training_splits
from pidnet_deploy.data.stats import check_no_overlap, scan_split
from pidnet_deploy.evaluation.budget import Budget
from pidnet_deploy.evaluation.examples import EvalSet

_MAX_HELD_OUT = 500  # every trial is scored on all of them


@dataclass(frozen=True)
class Images:
    """Either split may have labels."""

    train: Dataset
    held_out: Dataset
    reader: LabelReader | None  # of the training labels
    rare_classes: list[int]
    usual_size: Size
    fingerprint: str


def open_images(
    data: PathLike, stated: DataOptions, card: Card, budget: Budget, progress: bool
) -> Images:
    """Decode every image once, so that a bad file cannot stop the run half-way."""
    train, held_out = training_splits(as_path(data, "the data"), stated, need_labels=False)
    held_out = held_out.subset(evenly_spaced(held_out.samples, _MAX_HELD_OUT))
    budget.require_labels(
        held_out.labelled, "the held-out images have no labels; use --min-agreement in its place"
    )
    readers, stats = [], []
    for split in (train, held_out):
        refuse_masks(split, "pass the images themselves")
        readers.append(reader := EvalSet(split, card, DEFAULT_SIZE).reader)
        stats.append(scan_split(split.samples, reader, usable_cores(), progress))
        if reader and not stats[-1].pixels.any():
            raise PidnetError(f"every pixel is void in the masks of {split.describe()}")
    seen, held = stats
    check_no_overlap(seen, held)
    if reader:
        budget.require_classes(dict(zip(reader.names, held.pixels.tolist(), strict=True)))
    fingerprint = sha256((seen.contents + held.contents).encode())
    return Images(train, held_out, readers[0], seen.rare_classes, seen.usual_size, fingerprint)
