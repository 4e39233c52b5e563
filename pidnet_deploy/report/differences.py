"""Pictures of the images on which an engine differs most from its baseline, and from the labels."""

import numpy as np
from msgspec import Struct

from pidnet_deploy.core.files import printable
from pidnet_deploy.evaluation.comparison import Prediction
from pidnet_deploy.evaluation.examples import DRAWN_SCENE, EvalImage
from pidnet_deploy.report.pictures import Thumbnail

_KEPT = 3


class Difference(Struct, frozen=True):
    """One image, as three JPEG files."""

    name: str
    share: float  # of its pixels that differ
    engine: bytes
    expected: bytes
    difference: bytes
    from_labels: bool  # and not from the baseline


class WorstImages:
    """Keeps pictures of the few images on which the largest share of pixels differs."""

    def __init__(self) -> None:
        self._kept: dict[bool, list[Difference]] = {False: [], True: []}

    @property
    def worst(self) -> list[Difference]:
        """List the images of both kinds, the worst of each first."""
        return [*self._kept[False], *self._kept[True]]

    def add(self, example: EvalImage, engine: Prediction, baseline: Prediction) -> None:
        """Draw this image if it is among the worst so far."""
        for from_labels, expected in ((False, baseline.mask), (True, example.labels)):
            if expected is None or not (known := expected >= 0).any():
                continue
            differs, kept = (engine.mask != expected) & known, self._kept[from_labels]
            share = float(np.count_nonzero(differs) / np.count_nonzero(known))
            if len(kept) == _KEPT and share <= kept[-1].share:
                continue
            picture, palette = Thumbnail(example.image), example.card.palette
            overlays = picture.overlay(engine.mask, palette), picture.overlay(expected, palette)
            name = printable(example.file.name) if example.file else DRAWN_SCENE
            kept.append(Difference(name, share, *overlays, picture.marked(differs), from_labels))
            kept[:] = sorted(kept, key=lambda each: -each.share)[:_KEPT]
