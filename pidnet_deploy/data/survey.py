"""Reading a whole data set once before training, so that a fault stops nothing half-way."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import sha256
from pidnet_deploy.core.progress import bar
from pidnet_deploy.data.labels import LabelReader
from pidnet_deploy.data.layouts import Dataset, Sample, find_splits, open_dataset

_CHUNK = 64


@dataclass(frozen=True)
class Survey:
    """What one split holds."""

    pixels: NDArray[np.int64]  # of each class
    usual_size: Size
    hashes: dict[str, Path]  # of the decoded images


def training_splits(root: Path) -> tuple[Dataset, Dataset]:
    """Return the training and validation images. With one split, its last tenth validates."""
    train = open_dataset(root, usual="train")
    if not train.labelled:
        raise PidnetError(f"{root} has images but no masks; docs/train.md lists the layouts")
    if any(name and name.startswith("val") and name != train.split for name in find_splits(root)):
        validation = open_dataset(root, usual="val")
        if not validation.labelled:
            raise PidnetError(f"the split {validation.split} of {root} has no masks")
        return train, validation
    if len(train.samples) < 2:
        raise PidnetError(f"{root} has one image; training needs another to validate on")
    # One block, because neighbouring frames are so alike that a scattered share would flatter.
    cut = -max(len(train.samples) // 10, 1)
    held_out = replace(train, split="held out", samples=train.samples[cut:])
    return replace(train, samples=train.samples[:cut]), held_out


def survey(samples: Sequence[Sample], reader: LabelReader, threads: int, progress: bool) -> Survey:
    """Decode every image and mask. The error for one that is at fault names it."""

    def look(sample: Sample) -> tuple[NDArray[np.intp], Size, str]:
        image, labels = reader.read_pair(sample)
        counts = np.bincount(labels.ravel() + 1, minlength=len(reader.names) + 1)[1:]
        return counts, (image.shape[0], image.shape[1]), sha256(image.tobytes())

    pixels, sizes, hashes = np.zeros(len(reader.names), np.int64), Counter[Size](), {}
    meter = bar("Checking the data", progress, total=len(samples), unit="image")
    with meter, ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(samples), _CHUNK):
            chunk = samples[start : start + _CHUNK]
            for sample, (counts, size, digest) in zip(chunk, pool.map(look, chunk), strict=True):
                pixels += counts
                sizes[size] += 1
                hashes[digest] = sample.image
                meter.update()
    return Survey(pixels, sizes.most_common(1)[0][0], hashes)


def check_apart(train: Survey, validation: Survey) -> None:
    """Refuse validation images that are also trained on, under any name."""
    if both := sorted(train.hashes.keys() & validation.hashes.keys()):
        more = f", as are {len(both) - 1} more" if both[1:] else ""
        raise PidnetError(
            f"{validation.hashes[both[0]]} is in both splits (it is {train.hashes[both[0]]}){more};"
            " the validation score would be inflated"
        )
