"""A data set in the one form that every format is read into."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.core.files import printable, read_bytes, sha256

# The split names that are recognised in the names of folders and lists.
SPLIT_NAMES = ("train", "val", "test", "trainval", "valid", "validation", "training")

Item = TypeVar("Item")


class Annotation(Protocol):
    """One image's ground truth, in whatever form its format stores it."""

    @property
    def path(self) -> Path:
        """Return the file that holds it, which other annotations may share."""

    def decode(self, *, as_colours: bool = False) -> tuple[NDArray[np.int32], bool]:
        """Return each pixel's value, and whether the values are colours (0xRRGGBB) or ids."""

    def sha256(self) -> str:
        """Hash its contents."""


class Sample(NamedTuple):
    """One image, and its ground truth if the data set is labelled."""

    image: Path
    annotation: Annotation | None


class Split(NamedTuple):
    """A split that a format has detected. Its files are not listed until it is opened."""

    source: Path  # the folder or the list file that holds its images
    list_samples: Callable[[Path], list[Sample]]  # is called with `source`


@dataclass(frozen=True)
class Dataset:
    """One split of a data set."""

    root: Path
    split: str | None
    samples: tuple[Sample, ...]

    @property
    def labelled(self) -> bool:
        """Say whether there are annotations. Either every image has one, or none has."""
        return self.samples[0].annotation is not None

    def joined(self, other: "Dataset") -> "Dataset":
        """Return both splits as one."""
        return Dataset(self.root, None, self.samples + other.samples)

    def subset(self, samples: Sequence[Sample]) -> "Dataset":
        """Return the same split with only these samples."""
        return replace(self, samples=tuple(samples))

    def without_labels(self) -> "Dataset":
        """Return the same images with no annotations."""
        return self.subset([Sample(sample.image, None) for sample in self.samples])

    def describe(self, *, full_path: bool = True) -> str:
        """Return one line for messages. Files that users pass on must not hold the full path."""
        name = self.root if full_path else printable(Path(os.path.abspath(self.root)).name)
        split = f", split {self.split}" if self.split else ""
        count = len(self.samples)
        return f"{name}{split}: {count} {'image' if count == 1 else 'images'}"

    def sha256(self) -> str:
        """Hash the contents and the order of the images and annotations, but not their paths."""
        lines = (
            sha256(read_bytes(image)) + (f" {annotation.sha256()}" if annotation else "")
            for image, annotation in self.samples
        )
        return sha256("\n".join(lines).encode())


def evenly_spaced(items: Sequence[Item], limit: int) -> list[Item]:
    """Take up to `limit` items at even intervals, since neighbouring video frames are alike."""
    count = min(len(items), limit)
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]
