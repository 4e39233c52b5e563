"""Pictures of the images on which an engine differs most from its baseline."""

import numpy as np
from msgspec import Struct
from PIL import Image

from pidnet_deploy.core.files import printable
from pidnet_deploy.evaluation.comparison import Prediction
from pidnet_deploy.evaluation.examples import DRAWN_SCENE, EvalImage
from pidnet_deploy.imaging.images import Pixels, encode_image
from pidnet_deploy.runtime.result import Result

_KEPT = 3
_LONGEST_SIDE = 640
_RED = 255, 40, 40


class Difference(Struct, frozen=True):
    """One image, as three JPEG files."""

    name: str
    share: float  # of its pixels that differ
    engine: bytes
    baseline: bytes
    difference: bytes


class WorstImages:
    """Keeps pictures of the few images on which the largest share of pixels differs."""

    def __init__(self) -> None:
        self.worst: list[Difference] = []

    def add(self, example: EvalImage, engine: Prediction, baseline: Prediction) -> None:
        """Draw this image if it is among the worst so far."""
        differs, card = engine.mask != baseline.mask, example.card
        share = float(differs.mean())
        if len(self.worst) == _KEPT and share <= self.worst[-1].share:
            return
        scale = min(_LONGEST_SIDE / max(differs.shape), 1)
        size = max(round(differs.shape[1] * scale), 1), max(round(len(differs) * scale), 1)
        image = Image.fromarray(example.image).resize(size, Image.Resampling.BOX)
        nearest = Image.Resampling.NEAREST
        masks = (Image.fromarray(each.mask).resize(size, nearest) for each in (engine, baseline))
        overlays = [Result(np.asarray(mask), np.asarray(image), card).overlay() for mask in masks]
        marked = np.asarray(image.convert("L").convert("RGB")) // 2
        # Shrinking must not lose a pixel that differs.
        spots = Image.fromarray(differs.astype(np.float32)).resize(size, Image.Resampling.BOX)
        marked[np.asarray(spots) > 0] = _RED
        name = printable(example.file.name) if example.file else DRAWN_SCENE
        self.worst.append(Difference(name, share, *map(_jpeg, (*overlays, marked))))
        self.worst = sorted(self.worst, key=lambda kept: -kept.share)[:_KEPT]


def _jpeg(pixels: Pixels) -> bytes:
    return encode_image(Image.fromarray(pixels), "JPEG", quality=88, subsampling=0)
