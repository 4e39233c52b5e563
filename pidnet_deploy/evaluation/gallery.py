"""Pictures of the images on which an engine differs most from its baseline."""

import numpy as np
from msgspec import Struct
from PIL import Image

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.core.files import printable
from pidnet_deploy.evaluation.cases import Case
from pidnet_deploy.imaging.images import Mask, Pixels, encoded
from pidnet_deploy.runtime.result import Result

_KEPT = 3
_LONGEST_SIDE = 640
_DIFFERENT = 255, 40, 40


class Difference(Struct, frozen=True):
    """One image, as three JPEG files."""

    name: str
    share: float  # of its pixels that differ
    engine: bytes
    baseline: bytes
    difference: bytes


class Gallery:
    """Keeps the worst few of any number of images."""

    def __init__(self) -> None:
        self.worst: list[Difference] = []

    def add(self, case: Case, card: Card, engine: Mask, baseline: Mask) -> None:
        """Consider one image."""
        differs = engine != baseline
        share = float(differs.mean())
        if len(self.worst) == _KEPT and share <= self.worst[-1].share:
            return
        scale = min(_LONGEST_SIDE / max(engine.shape), 1)
        size = max(round(engine.shape[1] * scale), 1), max(round(len(engine) * scale), 1)
        image = Image.fromarray(case.image).resize(size, Image.Resampling.BOX)
        masks = (
            Image.fromarray(m).resize(size, Image.Resampling.NEAREST) for m in (engine, baseline)
        )
        overlays = [Result(np.asarray(mask), np.asarray(image), card).overlay() for mask in masks]
        marked = np.asarray(image.convert("L").convert("RGB")) // 2
        # Shrinking must not lose a pixel that differs.
        spots = Image.fromarray(differs.astype(np.float32)).resize(size, Image.Resampling.BOX)
        marked[np.asarray(spots) > 0] = _DIFFERENT
        name = printable(case.file.name) if case.file else "a drawn street scene"
        self.worst.append(Difference(name, share, *map(_jpeg, (*overlays, marked))))
        self.worst = sorted(self.worst, key=lambda found: -found.share)[:_KEPT]


def _jpeg(pixels: Pixels) -> bytes:
    return encoded(Image.fromarray(pixels), "JPEG", quality=88, subsampling=0)
