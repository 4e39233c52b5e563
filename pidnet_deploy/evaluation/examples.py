"""The images to evaluate on: a data set's, or drawn street scenes where there is no data."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from pidnet_deploy.artifacts.card import Card, Size
from pidnet_deploy.core.files import read_bytes, sha256
from pidnet_deploy.data.dataset import Dataset, evenly_spaced
from pidnet_deploy.data.labels import LabelReader, Labels, read_sample
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.imaging.scene import street_scene

DRAWN_SCENE = "a drawn street scene"  # what is shown in place of a file's name
_DRAWN_SCENES = 4
_TIMED_IMAGES = 4
_LOGIT_IMAGES = 8  # every class has logits everywhere, so a few images show their error


@dataclass(frozen=True, eq=False)
class EvalImage:
    """One decoded image of an `EvalSet`."""

    index: int
    card: Card  # whose class ids the labels have
    image: Pixels
    file: Path | None  # None for a drawn scene
    labels: Labels | None
    with_logits: bool  # whether to compare its logits as well as its masks

    @cached_property
    def key(self) -> str:
        """Identify the image on any machine. Decoders differ, so this hashes the file's bytes."""
        return sha256(read_bytes(self.file) if self.file else self.image.tobytes())


class EvalSet:
    """Decodes one image at a time, with its labels in the class ids of the model's `card`.

    With no `dataset`, scenes are drawn at `scene_size`. Up to `cache_bytes` of decoded images are
    kept, for a caller that iterates many times.
    """

    def __init__(
        self, dataset: Dataset | None, card: Card, scene_size: Size, cache_bytes: int = 0
    ) -> None:
        self.dataset, self.card, self._scene_size = dataset, card, scene_size
        self._cache: dict[int, EvalImage] = {}
        self._free_bytes = cache_bytes
        self.reader = None
        if dataset and dataset.labelled:
            self.reader = LabelReader(dataset, dict(zip(card.classes, card.palette, strict=True)))
        self.names = self.reader.names if self.reader else [*card.classes]

    def __len__(self) -> int:
        return len(self.dataset.samples) if self.dataset else _DRAWN_SCENES

    def __iter__(self) -> Iterator[EvalImage]:
        return (self._cache.get(index) or self._load(index) for index in range(len(self)))

    @cached_property
    def timing_images(self) -> list[Pixels]:
        """Return those of the first few images that have the size of the first."""
        images = [example.image for example in islice(self, _TIMED_IMAGES)]
        return [image for image in images if image.shape == images[0].shape]

    def sha256(self) -> str:
        """Hash the images and their labels."""
        if self.dataset:
            return self.dataset.sha256()
        return sha256("".join(example.key for example in self).encode())

    def _load(self, index: int) -> EvalImage:
        if self.dataset is None:
            scene = street_scene(self._scene_size, index)
            return self._cache.setdefault(
                index, EvalImage(index, self.card, scene, None, None, True)
            )
        sample = self.dataset.samples[index]
        image, labels = read_sample(sample, self.reader)
        with_logits = index in evenly_spaced(range(len(self)), _LOGIT_IMAGES)
        example = EvalImage(index, self.card, image, sample.image, labels, with_logits)
        self._free_bytes -= image.nbytes + (0 if labels is None else labels.nbytes)
        if self._free_bytes >= 0:
            self._cache[index] = example
        return example
