"""The models in a comparison: an engine, and as its baseline PyTorch or another model file."""

import zlib
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from typing import Any

import numpy as np

from pidnet_deploy.artifacts.card import ORIGINAL, Card, Size
from pidnet_deploy.core.errors import PidnetError, install_hint, require
from pidnet_deploy.core.files import PathLike, as_path, kind_of
from pidnet_deploy.core.limits import check_size
from pidnet_deploy.evaluation.comparison import Prediction
from pidnet_deploy.evaluation.examples import EvalImage, EvalSet
from pidnet_deploy.evaluation.runners import Baseline, Runner
from pidnet_deploy.imaging import reference
from pidnet_deploy.models.named import find_original
from pidnet_deploy.runtime.segmenter import Segmenter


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
    """Return the file or the name of the weights that an engine was made from."""
    if not (engine.card.foreign or find_spec("torch")):
        raise PidnetError(
            f"the baseline needs torch: {install_hint('export')}, or run the bench with"
            " --save-baseline FILE where torch is, and with --baseline FILE here"
        )
    source = find_original(engine.card, engine.path, weights, progress)
    return source.file if source.file and source.weights.path else source.weights.name


def open_baseline(
    model: PathLike,
    card: Card,
    size: Size | None,
    device: str,
    *,
    own_weights: bool,
    **options: Any,
) -> Baseline:
    """Open the baseline for the engine with this `card` and `device`.

    With `own_weights`, `model` is what the engine was made from. Otherwise it is `--against`, which
    runs on its default backend, and at `size` only if it has no size of its own.
    """
    if own_weights:
        backend, options["device"] = original_backend(card, device)
        if card.foreign:
            from pidnet_deploy.evaluation.original_baseline import OriginalBaseline

            assert size is not None
            return OriginalBaseline(model, card, size, **options)
        options |= {"variant": card.variant, "backend": backend}
        return Baseline(Segmenter(model, size=size or ORIGINAL, **options), model, card)
    if device == "cpu" and kind_of(as_path(model, "--against")) != "plan":
        options["device"] = "cpu"
    segmenter = Segmenter(model, **options)
    if size and not segmenter.card.size and segmenter.size != size:
        segmenter.close()
        segmenter = Segmenter(model, size=size, **options)
    return Baseline(segmenter, model, card)


def original_backend(card: Card, device: str) -> tuple[str, str]:
    """Return the backend that runs weights as they came, and the device that it can use."""
    if not card.foreign:
        return "torch", torch_device(device)
    has_cuda = "CUDAExecutionProvider" in require("onnxruntime", "cpu").get_available_providers()
    return "onnxruntime", device if has_cuda else "cpu"


def torch_device(device: str) -> str:
    """Return this device if torch can use it, and otherwise the CPU."""
    return device if device != "cpu" and require("torch", "export").cuda.is_available() else "cpu"
