"""The models in a comparison: an engine, and as its baseline PyTorch or another model file."""

import zlib
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from typing import Any

import numpy as np

from pidnet_deploy.artifacts.card import ORIGINAL, Card, Size
from pidnet_deploy.artifacts.classes import are_numbers, canonical
from pidnet_deploy.core.errors import PidnetError, install_hint, require
from pidnet_deploy.core.files import PathLike, as_path, kind_of
from pidnet_deploy.core.limits import check_size
from pidnet_deploy.evaluation.comparison import Prediction
from pidnet_deploy.evaluation.examples import EvalImage, EvalSet
from pidnet_deploy.imaging import reference
from pidnet_deploy.models.named import find_original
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


class MultiScale:
    """Test-time augmentation: averages a runner's probabilities over scales, and a flip."""

    def __init__(self, runner: Runner, scales: Sequence[float], flip: bool) -> None:
        if runner.segmenter.card.size and list(scales) != [1]:
            raise PidnetError("--scales needs a checkpoint, or a file exported with --size dynamic")
        self.size, self._runner, self._scales, self._flip = runner.size, runner, scales, flip

    def predict(self, example: EvalImage) -> Prediction:
        """Return the averaged mask, with the logits of one plain call."""
        segmenter, (height, width, _) = self._runner.segmenter, example.image.shape
        total = np.zeros((len(segmenter.classes), height, width), np.float32)
        for scale in self._scales:
            rows, columns = (max(round(n * scale), 1) for n in self.size or (height, width))
            check_size(rows, columns, f"the image at scale {scale}")
            for step in (1, -1) if self._flip else (1,):
                _, logits, placement = segmenter.logits_at(
                    example.image[:, ::step], (rows, columns)
                )
                scores = reference.upsample(logits, placement, segmenter.card.align_corners)
                np.exp(scores - scores.max(0), out=scores)
                total += (scores / scores.sum(0))[..., ::step]
        plain_logits = self._runner.predict(example).logits if example.with_logits else None
        return Prediction(self._runner.engine_ids[total.argmax(0)], plain_logits)


class CachedBaseline:
    """Runs a baseline once and closes it, so that a small device never holds two models."""

    def __init__(self, baseline: Baseline, examples: EvalSet) -> None:
        self.size = baseline.size
        with closing(baseline):
            self._stored = [
                (zlib.compress(mask.tobytes(), 1), logits)
                for mask, logits in map(baseline.predict, examples)
            ]

    def predict(self, example: EvalImage) -> Prediction:
        """Return the stored prediction."""
        compressed, logits = self._stored[example.index]
        mask = np.frombuffer(zlib.decompress(compressed), np.uint8)
        return Prediction(mask.reshape(example.image.shape[:2]), logits)


def find_checkpoint(engine: Segmenter, weights: PathLike | None, progress: bool) -> PathLike:
    """Return the file or the name of the weights that an engine was made from, for PyTorch."""
    if not find_spec("torch"):
        raise PidnetError(
            f"the baseline needs torch: {install_hint('export')}, or run the bench with"
            " --save-baseline FILE where torch is, and with --baseline FILE here"
        )
    source = find_original(engine.card, engine.path, weights, progress)
    return source.file if source.file and source.weights.path else source.weights.name


def open_baseline(
    model: PathLike, card: Card, size: Size | None, device: str, *, pytorch: bool, **options: Any
) -> Baseline:
    """Open the baseline for the engine with this `card` and `device`.

    With `pytorch`, `model` is the engine's own weights. Otherwise it is that of `--against`, which
    runs on its default backend, and at `size` only if it has no size of its own.
    """
    if pytorch:
        options |= {"variant": card.variant, "backend": "torch", "device": torch_device(device)}
        return Baseline(Segmenter(model, size=size or ORIGINAL, **options), model, card)
    if device == "cpu" and kind_of(as_path(model, "--against")) != "plan":
        options["device"] = "cpu"
    segmenter = Segmenter(model, **options)
    if size and not segmenter.card.size and segmenter.size != size:
        segmenter.close()
        segmenter = Segmenter(model, size=size, **options)
    return Baseline(segmenter, model, card)


def torch_device(device: str) -> str:
    """Return this device if torch can use it, and otherwise the CPU."""
    return device if device != "cpu" and require("torch", "export").cuda.is_available() else "cpu"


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
