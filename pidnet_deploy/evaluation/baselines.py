"""What an engine is compared with: its own weights in PyTorch, or another model."""

from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from typing import Any

import numpy as np

from pidnet_deploy.artifacts.card import Card, Size
from pidnet_deploy.artifacts.classes import are_numbers, canonical
from pidnet_deploy.core.errors import PidnetError, install_hint, require
from pidnet_deploy.core.files import PathLike, as_path, kind_of
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.evaluation.cases import Case
from pidnet_deploy.evaluation.comparison import Prediction
from pidnet_deploy.imaging.mask import decode_mask
from pidnet_deploy.models.named import find_original
from pidnet_deploy.runtime.segmenter import Segmenter


def predict(segmenter: Segmenter, case: Case) -> Prediction:
    """Run an engine as an application would, and fetch its logits where they are compared."""
    logits = segmenter.logits(case.image) if case.with_logits else None
    return Prediction(segmenter.predict(case.image).mask, logits)


class Baseline:
    """A model whose predictions are given in the engine's class ids.

    `model` is what `segmenter` was opened from, and `card` is the engine's.
    """

    def __init__(self, segmenter: Segmenter, model: PathLike, card: Card) -> None:
        self.segmenter, self.model = segmenter, model
        self.same_weights = segmenter.card.weights.sha256 == card.weights.sha256
        try:
            ids = range(len(card.classes)) if self.same_weights else _ids(segmenter, card.classes)
        except PidnetError:
            segmenter.close()
            raise
        self.ids = np.array(ids, np.uint8)

    def predict(self, case: Case) -> Prediction:
        """Return the mask, with the logits if the engine's should equal them."""
        if not (self.same_weights and case.with_logits):
            return Prediction(self.ids[self.segmenter.predict(case.image).mask])
        logits = self.segmenter.logits(case.image)
        with closing(Workers(1)) as workers:
            aligned = self.segmenter.card.align_corners
            return Prediction(decode_mask(logits, case.image.shape[:2], aligned, workers), logits)

    def close(self) -> None:
        """Release the model."""
        self.segmenter.close()


def open_pytorch(
    engine: Segmenter, weights: PathLike | None, size: Size | None, progress: bool
) -> Baseline:
    """Open an engine's own weights in PyTorch, on its GPU if torch can."""
    if not find_spec("torch"):
        raise PidnetError(
            f"the baseline needs torch: {install_hint('export')}, or run the bench with"
            " --save-baseline FILE where torch is, and with --baseline FILE here"
        )
    source = find_original(engine.card, engine.path, weights, progress)
    model = source.file if source.file and source.weights.path else source.weights.name
    segmenter = Segmenter(
        model,
        variant=engine.card.variant,
        backend="torch",
        device=torch_device(engine.device),
        threads=engine.threads,
        size=size,
    )
    return Baseline(segmenter, model, engine.card)


def open_other(
    model: PathLike, card: Card, size: Size | None, engine_device: str, **options: Any
) -> Baseline:
    """Open the model of `--against` on its default backend, at `size` unless it has its own."""
    if engine_device == "cpu" and kind_of(as_path(model, "--against")) != "plan":
        options["device"] = "cpu"
    segmenter = Segmenter(model, **options)
    if size and not segmenter.size:
        segmenter.close()
        segmenter = Segmenter(model, size=size, **options)
    return Baseline(segmenter, model, card)


def torch_device(device: str) -> str:
    """Return this device if torch can use it, and otherwise the CPU."""
    return device if device != "cpu" and require("torch", "export").cuda.is_available() else "cpu"


def _ids(other: Segmenter, classes: Sequence[str]) -> Sequence[int]:
    """Return the engine's id for each of another model's classes."""
    if are_numbers(classes) or are_numbers(other.classes) or other.card.classes_assumed:
        if len(classes) != len(other.classes):
            raise PidnetError(
                f"{other.path} has {len(other.classes)} classes and the engine has {len(classes)};"
                " export both with --classes, so that they can be matched by name"
            )
        return range(len(classes))
    ids = {canonical(name): index for index, name in enumerate(classes)}
    if missing := [name for name in other.classes if canonical(name) not in ids]:
        raise PidnetError(
            f"{other.path} has classes that the engine lacks ({', '.join(missing)}), so the two"
            " cannot be compared"
        )
    return [ids[canonical(name)] for name in other.classes]
