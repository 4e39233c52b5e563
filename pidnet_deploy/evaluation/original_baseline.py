"""The baseline of an imported model: its original file, on ONNX Runtime."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Card, Size
from pidnet_deploy.conversion.foreign.normalisation import Normalisation
from pidnet_deploy.conversion.foreign.original import Original
from pidnet_deploy.core.files import PathLike, write_bytes
from pidnet_deploy.evaluation.comparison import Prediction
from pidnet_deploy.evaluation.examples import EvalImage
from pidnet_deploy.evaluation.runners import Baseline
from pidnet_deploy.models.named import locate
from pidnet_deploy.runtime.segmenter import Segmenter


class OriginalBaseline(Baseline):
    """Runs the file's own nodes, with their upsampling, between our resize and our argmax."""

    def __init__(self, model: PathLike, card: Card, size: Size, **options: Any) -> None:
        original = Original(locate(model), Normalisation.of(card), None, size)
        own = replace(original.card_at(size), classes=card.classes, palette=card.palette)
        with ExitStack() as stack:
            folder = stack.enter_context(TemporaryDirectory())

            def open_graph(name: str, upsampled: bool) -> Segmenter:
                graph = original.wrapped(own, upsampled=upsampled)
                write_bytes(file := Path(folder, name), graph.SerializeToString())
                return stack.enter_context(Segmenter(file, backend="onnxruntime", **options))

            whole = self._small = open_graph("whole.onnx", True)
            if whole.card.output_stride != own.output_stride:  # for logits like an engine's
                self._small = open_graph("logits.onnx", False)
            super().__init__(whole, whole.path, card)
            self._resources = stack.pop_all()

    def predict(self, example: EvalImage) -> Prediction:
        """Return the mask, and any logits at the engine's resolution."""
        logits = self._small.logits(example.image) if example.with_logits else None
        return Prediction(self.segmenter.predict(example.image).mask, logits)

    def close(self) -> None:
        """Release the models, and remove their files."""
        self._resources.close()
