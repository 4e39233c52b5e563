"""A data set in the one form that every format is read into."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from pidnet_deploy.artifacts.class_files import ClassTable
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import printable, read_bytes, sha256
from pidnet_deploy.data.class_tables import merged
from pidnet_deploy.data.options import DataOptions, FormatName, Orientation
from pidnet_deploy.data.orientation import Photo
from pidnet_deploy.data.raster import Raster
from pidnet_deploy.imaging.images import Pixels, to_pixels

# The split names that are recognised in the names of folders and lists.
SPLIT_NAMES = ("train", "val", "test", "trainval", "valid", "validation", "training")

Item = TypeVar("Item")


class Annotation(Protocol):
    """One image's ground truth, in whatever form its format stores it."""

    @property
    def path(self) -> Path:
        """Return the file that holds it, which other annotations may share."""

    def decode(self, photo: Photo, orientation: Orientation | None) -> Raster:
        """Return its pixels, in the size and orientation of the upright photo."""

    def sha256(self) -> str:
        """Hash its contents."""


class Sample(NamedTuple):
    """One image, and its ground truth if the data set is labelled."""

    image: Path
    annotation: Annotation | None
    bits: int | None = None  # the depth of its data, if its samples have 16

    def pixels(self) -> Pixels:
        """Decode the image."""
        return to_pixels(self.image, self.bits)


class Listing(NamedTuple):
    """What a format reads of one split."""

    samples: Sequence[Sample]
    classes: ClassTable | None = None  # where its annotations or its own description state them
    notes: Sequence[str] = ()  # on what was left out


class Split(NamedTuple):
    """A split that a format has detected. Its files are not listed until it is opened."""

    source: Path  # the folder or the file that holds or lists its images
    list_samples: Callable[[Path], Listing]  # is called with `source`


@dataclass(frozen=True)
class Layout:
    """A format's finding in a folder."""

    name: FormatName
    title: str
    evidence: Path  # a file or folder by which it was recognised
    splits: dict[str | None, Split]  # the name is None where the data is not split
    labelled: bool = True
    has_shapes: bool = False  # whose annotations name their classes, and need no ids or colours
    covers: tuple[FormatName, ...] = ()  # plainer formats that see the same files

    # The values and colours of each mask that has been looked at.
    values_seen: dict[Sample, tuple[Sequence[int], Sequence[int]]] = field(default_factory=dict)

    @cached_property
    def labelled_samples(self) -> list[Sample]:
        """List those of every split that can be listed."""
        samples = list[Sample]()
        for source, list_samples in self.splits.values():
            with suppress(PidnetError):
                samples += (each for each in list_samples(source).samples if each.annotation)
        return samples

    def describe(self) -> str:
        """Name the format, and why the data is taken for it."""
        return f"{self.title} ({self.evidence})"


@dataclass(frozen=True)
class Dataset:
    """One split of a data set."""

    root: Path
    split: str | None
    samples: tuple[Sample, ...]
    layout: Layout = field(repr=False)
    options: DataOptions
    class_table: ClassTable | None  # as the user or the data states it
    notes: tuple[str, ...]

    def decode(self, sample: Sample) -> Raster:
        """Return a labelled sample's annotation."""
        assert sample.annotation
        return sample.annotation.decode(Photo.read(sample.image), self.options.mask_orientation)

    @property
    def labelled(self) -> bool:
        """Say whether there are annotations. Either every image has one, or none has."""
        return self.samples[0].annotation is not None

    def joined(self, other: "Dataset") -> "Dataset":
        """Return both splits as one."""
        ours, theirs = self.class_table, other.class_table
        table = ours or theirs
        if ours and theirs and self.layout.has_shapes:
            table = merged(ours, theirs)
        elif ours and theirs and ours.rows != theirs.rows:
            raise PidnetError(
                f"{ours.source} and {theirs.source} list different classes, so an id may mean two"
                " things; export both splits with the same classes"
            )
        samples, notes = (
            self.samples + other.samples,
            tuple(dict.fromkeys(self.notes + other.notes)),
        )
        return replace(self, split=None, samples=samples, class_table=table, notes=notes)

    def subset(self, samples: Sequence[Sample]) -> "Dataset":
        """Return the same split with only these samples."""
        return replace(self, samples=tuple(samples))

    def without_labels(self) -> "Dataset":
        """Return the same images with no annotations."""
        return self.subset([sample._replace(annotation=None) for sample in self.samples])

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
            for image, annotation, _ in self.samples
        )
        return sha256("\n".join(lines).encode())

    def label_settings(self) -> object:
        """Return what else decides the pixels and labels, for the key of a cached result."""
        table = self.class_table and (self.class_table.rows, self.class_table.void)
        return (table, self.options.arguments()) if self.labelled else self.options.bits


def split_name(subset: str) -> str | None:
    """Return the split that a tool's subset is. CVAT calls data with no splits `default`."""
    return None if subset.lower() == "default" else subset.lower()


def left_out(images: Sequence[Path], reason: str) -> list[str]:
    """Return a note on images that have no annotation, if there are any."""
    if not images:
        return []
    return [
        f"images that are left out, as they have {reason}: {len(images)}, such as {images[0].name}"
    ]


def evenly_spaced(items: Sequence[Item], limit: int) -> list[Item]:
    """Take up to `limit` items at even intervals, since neighbouring video frames are alike."""
    count = min(len(items), limit)
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]
