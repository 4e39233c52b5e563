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
    pixels: NDArray[np.int64]
    size: Size
    image_hash: str
    labels_hash: bytes


def scan_split(
    samples: Sequence[Sample], reader: LabelReader | None, threads: int, progress: bool
) -> SplitStats:
    """Decode every image, and with a `reader` its labels. The error for a bad file names it."""
    pixels, images, most, best = np.zeros((4, len(reader.names) if reader else 0), np.int64)
    sizes, hashes, contents = Counter[Size](), {}, hashlib.sha256()
    results = parallel_map(partial(_inspect, reader=reader), samples, threads)
    with bar("Checking the data", progress, results, total=len(samples), unit="image") as shown:
        for index, found in enumerate(shown):
            pixels += found.pixels
            images += found.pixels > 0
            best[found.pixels > most] = index
            np.maximum(most, found.pixels, out=most)
            sizes[found.size] += 1
            hashes[found.image_hash] = samples[index].image
            contents.update(found.image_hash.encode() + found.labels_hash)
    return SplitStats(pixels, images, best, sizes, hashes, contents.hexdigest())


def _inspect(sample: Sample, reader: LabelReader | None) -> _Found:
    image, labels = read_sample(sample, reader)
    counts, labels_hash = np.zeros(0, np.int64), b""
    if reader and labels is not None:
        # Labels come in long runs, which are quicker to count and to hash than their pixels.
        flat = labels.ravel()
        ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]), flat.size - 1)
        lengths = np.diff(ends, prepend=-1)
        counts = np.bincount(flat[ends] + 1, lengths, len(reader.names) + 1)[1:].astype(np.int64)
        labels_hash = hashlib.sha256(ends.tobytes() + flat[ends].tobytes()).digest()
    return _Found(counts, (image.shape[0], image.shape[1]), sha256(image.tobytes()), labels_hash)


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
