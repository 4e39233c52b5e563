"""Writing masks for submission to Cityscapes' test server."""

from pathlib import Path

import numpy as np
from PIL import Image

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.artifacts.classes import CITYSCAPES, canonical
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import atomic_writer
from pidnet_deploy.data.dataset import Dataset
from pidnet_deploy.data.public_sets import CITYSCAPES_IDS
from pidnet_deploy.evaluation.comparison import Prediction
from pidnet_deploy.evaluation.examples import EvalImage


class Submission:
    """Writes one grey PNG of label ids for each image, under the image's own name."""

    def __init__(self, folder: Path, card: Card, dataset: Dataset | None) -> None:
        ids = dict(zip(map(canonical, CITYSCAPES), CITYSCAPES_IDS, strict=True))
        if dataset is None or {*map(canonical, card.classes)} != {*ids}:
            raise PidnetError("--submission needs --data, and a model with Cityscapes' 19 classes")
        if folder.resolve().is_relative_to(dataset.root.resolve()) or any(
            sample.image.parent.resolve() == folder.resolve() for sample in dataset.samples
        ):
            raise PidnetError(f"{folder} is among the data; choose another --submission folder")
        if len({sample.image.stem for sample in dataset.samples}) < len(dataset.samples):
            raise PidnetError("two images have the same name, and their masks would too")
        self._folder = folder
        self._ids = np.array([ids[canonical(name)] for name in card.classes], np.uint8)

    def add(self, example: EvalImage, engine: Prediction, baseline: Prediction) -> None:
        """Write the engine's mask."""
        assert example.file is not None
        with atomic_writer(self._folder / f"{example.file.stem}.png") as file:
            Image.fromarray(self._ids[engine.mask]).save(file, "PNG")
