"""A `Segmenter` as one side of a comparison."""

from collections.abc import Sequence

import numpy as np

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.artifacts.classes import are_numbers, canonical
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike
from pidnet_deploy.evaluation.comparison import Prediction
from pidnet_deploy.evaluation.examples import EvalImage
from pidnet_deploy.runtime.segmenter import Segmenter


class Runner:
    """A `Predictor` that calls a `Segmenter`, which was opened from `model`."""

    def __init__(self, segmenter: Segmenter, model: PathLike) -> None:
        self.segmenter, self.model, self.size = segmenter, model, segmenter.size
        self.engine_ids = np.arange(len(segmenter.classes), dtype=np.uint8)  # of its own classes

    def predict(self, example: EvalImage) -> Prediction:
        """Get the mask as an application would, and the logits if they are to be compared."""
        result = self.segmenter.predict(example.image)
        return Prediction(result.mask, result.logits if example.with_logits else None)

    def close(self) -> None:
        """Release the model."""
        self.segmenter.close()


class Baseline(Runner):
    """A `Runner` whose masks are translated to the class ids in the engine's `card`."""

    def __init__(self, segmenter: Segmenter, model: PathLike, card: Card) -> None:
        super().__init__(segmenter, model)
        self.same_weights = segmenter.card.weights.sha256 == card.weights.sha256
        if not self.same_weights:
            try:
                self.engine_ids = np.array(_match_classes(segmenter, card.classes), np.uint8)
            except PidnetError:
                self.close()
                raise

    def predict(self, example: EvalImage) -> Prediction:
        """Return the mask, with the logits if the engine's should equal them."""
        mask, logits = super().predict(example)
        return Prediction(mask, logits) if self.same_weights else Prediction(self.engine_ids[mask])


def _match_classes(other: Segmenter, classes: Sequence[str]) -> Sequence[int]:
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
