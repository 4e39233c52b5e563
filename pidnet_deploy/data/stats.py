"""Decoding a whole split before a long job starts, so that a bad file cannot stop it half-way."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import sha256
from pidnet_deploy.core.parallel import parallel_map
from pidnet_deploy.core.progress import bar
from pidnet_deploy.data.dataset import Sample
from pidnet_deploy.data.labels import LabelReader, read_sample
from pidnet_deploy.data.runs import Runs

_RARE = 0.25  # of a class's even share of the pixels


@dataclass(frozen=True)
class SplitStats:
    """Statistics of one split."""

    pixels: NDArray[np.int64]  # the labelled pixels of each class; empty without labels
    images: NDArray[np.int64]  # the number of images that have each class
    best_images: NDArray[np.int64]  # the index of the image that has most of each class
    sizes: Counter[Size]  # the number of images of each size
    hashes: dict[str, Path]  # each image's file, by the hash of its decoded pixels
    contents: str  # a hash of the decoded images and labels, in their order

    @property
    def usual_size(self) -> Size:
        """Return the size of most images, or else the median area at the median aspect ratio."""
        size, count = self.sizes.most_common(1)[0]
        if 2 * count > self.sizes.total():
            return size
        by_area = sorted(self.sizes.elements(), key=lambda each: (math.prod(each), each))
        by_shape = sorted(by_area, key=lambda each: each[0] / each[1])
        area, (height, width) = math.prod(by_area[len(by_area) // 2]), by_shape[len(by_area) // 2]
        scale = math.sqrt(area / (height * width))
        return max(round(height * scale), 1), max(round(width * scale), 1)

    @property
    def rare_classes(self) -> list[int]:
        """Return the ids of the classes that have few pixels."""
        return np.flatnonzero(self.pixels * len(self.pixels) < _RARE * self.pixels.sum()).tolist()


class _Found(NamedTuple):
    size: Size
    image_hash: str
    runs: Runs | None


def scan_split(
    samples: Sequence[Sample], reader: LabelReader | None, threads: int, progress: bool
) -> SplitStats:
    """Decode every image, and with a `reader` its labels. The error for a bad file names it."""
    pixels, images, most, best = np.zeros((4, len(reader.names) if reader else 0), np.int64)
    sizes, hashes, contents = Counter[Size](), {}, hashlib.sha256()
    results = parallel_map(partial(_inspect, reader=reader), samples, threads)
    with bar("Checking the data", progress, results, total=len(samples), unit="image") as shown:
        for index, (size, image_hash, runs) in enumerate(shown):
            sizes[size] += 1
            hashes[image_hash] = samples[index].image
            contents.update(image_hash.encode())
            if reader and runs:
                reader.keep(samples[index], runs)
                contents.update(runs.ids.tobytes() + runs.lengths.tobytes())
                pixels += (counts := runs.pixels(len(pixels)))
                images += counts > 0
                best[counts > most] = index
                np.maximum(most, counts, out=most)
    return SplitStats(pixels, images, best, sizes, hashes, contents.hexdigest())


def _inspect(sample: Sample, reader: LabelReader | None) -> _Found:
    image, labels = read_sample(sample, reader)
    runs = None if labels is None else Runs.of(labels)
    return _Found((image.shape[0], image.shape[1]), sha256(image.tobytes()), runs)


def duplicates(first: SplitStats, second: SplitStats) -> list[tuple[Path, Path]]:
    """List the images that are in both splits, under any names."""
    both = first.hashes.keys() & second.hashes.keys()
    return sorted((first.hashes[digest], second.hashes[digest]) for digest in both)


def check_no_overlap(train: SplitStats, validation: SplitStats) -> None:
    """Refuse validation images that are also in the training split."""
    if both := duplicates(validation, train):
        more = f", as are {len(both) - 1} more" if len(both) > 1 else ""
        raise PidnetError(
            f"{both[0][0]} is in both splits (it is {both[0][1]}){more}; the validation score would"
            " be inflated"
        )
