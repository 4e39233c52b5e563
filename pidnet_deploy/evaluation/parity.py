"""The one comparison: an engine's masks against a baseline's, and both against the labels."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from pidnet_deploy.card import Card, Size
from pidnet_deploy.classes import CAMVID, CAMVID_AUTHORS, canonical
from pidnet_deploy.data.labels import LabelReader, Labels
from pidnet_deploy.data.layouts import Dataset
from pidnet_deploy.errors import PidnetError
from pidnet_deploy.files import read_bytes, sha256
from pidnet_deploy.images import Mask, Pixels, to_pixels
from pidnet_deploy.metrics import Confusion
from pidnet_deploy.scene import street_scene

_DRAWN_SCENES = 4
_TIMED_IMAGES = 4


class Case:
    """One image to compare on."""

    def __init__(self, image: Pixels, file: Path | None, labels: Labels | None) -> None:
        self.image, self.labels, self.file = image, labels, file
        self.name = str(file or "the drawn street scene")

    @cached_property
    def key(self) -> str:
        """Identify the image on any machine. Decoders differ, so a file is known by its bytes."""
        return sha256(read_bytes(self.file) if self.file else self.image.tobytes())


class Parity:
    """Accumulates the comparison over a data set, or over drawn scenes where there is none."""

    def __init__(self, dataset: Dataset | None, card: Card, scene_size: Size) -> None:
        self._dataset, self._scene_size = dataset, scene_size
        self._reader = None
        if dataset and dataset.labelled:
            self._reader = LabelReader(dataset, dict(zip(card.classes, card.palette, strict=True)))
        self.names = self._reader.names if self._reader else [*card.classes]
        self.engine, self.baseline = Confusion(len(self.names)), Confusion(len(self.names))
        self.timed: list[Pixels] = []  # the first few images of one size
        self._agreeing = self._pixels = self._images = 0

    def __len__(self) -> int:
        return len(self._dataset.samples) if self._dataset else _DRAWN_SCENES

    def __iter__(self) -> Iterator[Case]:
        if self._dataset is None:
            for seed in range(len(self)):
                yield Case(street_scene(self._scene_size, seed), None, None)
            return
        for sample in self._dataset.samples:
            reader = self._reader
            image, labels = reader.read_pair(sample) if reader else (to_pixels(sample.image), None)
            yield Case(image, sample.image, labels)

    def add(self, case: Case, engine: Mask, baseline: Mask) -> None:
        """Count one image."""
        self._agreeing += int(np.count_nonzero(engine == baseline))
        self._pixels += engine.size
        self._images += 1
        alike = all(image.shape == case.image.shape for image in self.timed)
        if alike and len(self.timed) < _TIMED_IMAGES:
            self.timed.append(case.image)
        if case.labels is not None:
            self.engine.add(case.labels, engine)
            self.baseline.add(case.labels, baseline)
            if self._images == min(len(self), 8):
                self._check_class_order()

    @property
    def agreement(self) -> float:
        """Return the share of all pixels, void ones included, on which the two agree."""
        return self._agreeing / self._pixels

    @property
    def drop(self) -> float | None:
        """Return the mIoU that the engine loses, in points."""
        engine, baseline = self.engine.miou(), self.baseline.miou()
        return None if engine is None or baseline is None else baseline - engine

    def _check_class_order(self) -> None:
        """CamVid has two class orders in use, and mixing them would only show as a low score."""
        if not self._reader or self._reader.convention.name != "CamVid":
            return
        if len(self.names) != len(CAMVID) or (score := self.baseline.miou()) is None:
            return
        for name, order in (("camvid", CAMVID), ("camvid-authors", CAMVID_AUTHORS)):
            ids = [*order]
            columns = [ids.index(canonical(class_name)) for class_name in self.names]
            if (other := self.baseline.miou(columns) or 0) > 2 * score + 10:
                raise PidnetError(
                    f"the weights number CamVid's classes in another order than was assumed"
                    f" (mIoU {score:.1f}, against {other:.1f} in their own); pass --classes {name}"
                )
