"""Decoding a whole split before a long job starts, so that a bad file cannot stop it half-way."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import sha256
from pidnet_deploy.core.progress import bar
from pidnet_deploy.data.dataset import Sample
from pidnet_deploy.data.labels import LabelReader, read_sample

_CHUNK = 64  # images that are queued at a time
_RARE = 0.25  # of a class's even share of the pixels


@dataclass(frozen=True)
class SplitStats:
    """Statistics of one split."""

    pixels: NDArray[np.int64]  # the labelled pixels of each class; empty without labels
    sizes: Counter[Size]  # the number of images of each size
    hashes: dict[str, Path]  # each image's file, by the hash of its decoded pixels

    @property
    def usual_size(self) -> Size:
        """Return the most common image size."""
        return self.sizes.most_common(1)[0][0]

    @property
    def rare_classes(self) -> list[int]:
        """Return the ids of the classes that have few pixels."""
        return np.flatnonzero(self.pixels * len(self.pixels) < _RARE * self.pixels.sum()).tolist()


def scan_split(
    samples: Sequence[Sample], reader: LabelReader | None, threads: int, progress: bool
) -> SplitStats:
    """Decode every image, and with a `reader` its labels. The error for a bad file names it."""
    classes = len(reader.names) if reader else 0

    def inspect(sample: Sample) -> tuple[NDArray[np.intp] | int, Size, str]:
        image, labels = read_sample(sample, reader)
        counts = 0 if labels is None else np.bincount(labels.ravel() + 1, minlength=classes + 1)[1:]
        return counts, (image.shape[0], image.shape[1]), sha256(image.tobytes())

    pixels, sizes, hashes = np.zeros(classes, np.int64), Counter[Size](), {}
    meter = bar("Checking the data", progress, total=len(samples), unit="image")
    with meter, ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(samples), _CHUNK):
            chunk = samples[start : start + _CHUNK]
            for sample, (counts, size, digest) in zip(chunk, pool.map(inspect, chunk), strict=True):
                pixels += counts
                sizes[size] += 1
                hashes[digest] = sample.image
                meter.update()
    return SplitStats(pixels, sizes, hashes)


def check_no_overlap(train: SplitStats, validation: SplitStats) -> None:
    """Refuse validation images that are also in the training split, under any name."""
    if both := sorted(train.hashes.keys() & validation.hashes.keys()):
        more = f", as are {len(both) - 1} more" if len(both) > 1 else ""
        raise PidnetError(
            f"{validation.hashes[both[0]]} is in both splits (it is {train.hashes[both[0]]}){more};"
            " the validation score would be inflated"
        )
