"""The images that a comparison runs on: a data set's, or drawn scenes where there is none."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from pidnet_deploy.artifacts.card import Card, Size
from pidnet_deploy.core.files import read_bytes, sha256
from pidnet_deploy.data.labels import LabelReader, Labels
from pidnet_deploy.data.layouts import Dataset, spread
from pidnet_deploy.imaging.images import Pixels, to_pixels
from pidnet_deploy.imaging.scene import street_scene

_DRAWN_SCENES = 4
_TIMED_IMAGES = 4
_LOGIT_IMAGES = 8  # every class has logits everywhere, so a few images show their error


@dataclass(frozen=True, eq=False)
class Case:
    """One image to compare on."""

    image: Pixels
    file: Path | None
    labels: Labels | None
    with_logits: bool  # whether to compare its logits as well as its masks

    @property
    def name(self) -> str:
        """Name the image in an error."""
        return str(self.file or "the drawn street scene")

    @cached_property
    def key(self) -> str:
        """Identify the image on any machine. Decoders differ, so a file is known by its bytes."""
        return sha256(read_bytes(self.file) if self.file else self.image.tobytes())


class Cases:
    """Reads one image at a time, with its labels in the model's own ids.

    Up to `cache_bytes` of decoded images are kept, for a caller that goes through them many times.
    """

    def __init__(
        self, dataset: Dataset | None, card: Card, scene_size: Size, cache_bytes: int = 0
    ) -> None:
        self._kept: dict[int, Case] = {}
        self.card, self._room = card, cache_bytes
        self._dataset, self._scene_size = dataset, scene_size
        self._reader = None
        if dataset and dataset.labelled:
            self._reader = LabelReader(dataset, dict(zip(card.classes, card.palette, strict=True)))
        self.names = self._reader.names if self._reader else [*card.classes]

    def __len__(self) -> int:
        return len(self._dataset.samples) if self._dataset else _DRAWN_SCENES

    def __iter__(self) -> Iterator[Case]:
        if self._dataset is None:
            yield from self._scenes
            return
        with_logits = spread(range(len(self)), _LOGIT_IMAGES)
        for index, sample in enumerate(self._dataset.samples):
            if index in self._kept:
                yield self._kept[index]
                continue
            reader = self._reader
            image, labels = reader.read_pair(sample) if reader else (to_pixels(sample.image), None)
            case = Case(image, sample.image, labels, index in with_logits)
            self._room -= image.nbytes + (0 if labels is None else labels.nbytes)
            if self._room >= 0:
                self._kept[index] = case
            yield case

    @cached_property
    def timed(self) -> list[Pixels]:
        """Return the images to time: the first few, if they have one size."""
        images = [case.image for case in islice(self, _TIMED_IMAGES)]
        return [image for image in images if image.shape == images[0].shape]

    def sha256(self) -> str:
        """Identify the images and their labels, wherever they are kept."""
        if self._dataset:
            return self._dataset.sha256()
        return sha256("".join(case.key for case in self).encode())

    @cached_property
    def _scenes(self) -> list[Case]:
        images = (street_scene(self._scene_size, seed) for seed in range(_DRAWN_SCENES))
        return [Case(image, None, None, True) for image in images]
