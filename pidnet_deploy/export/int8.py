"""From an FP32 graph and the user's images to an INT8 graph that passes the accuracy gate."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice, tee
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from msgspec import structs
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import DEFAULT_SIZE, Calibration, Card
from pidnet_deploy.artifacts.onnx_file import declare
from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.core.files import write_bytes
from pidnet_deploy.core.progress import bar
from pidnet_deploy.core.workers import Workers, usable_cores
from pidnet_deploy.data.dataset import Dataset, Sample, evenly_spaced
from pidnet_deploy.evaluation.comparison import Comparator, Comparison, Prediction
from pidnet_deploy.evaluation.confusion import Confusion
from pidnet_deploy.evaluation.examples import EvalImage, EvalSet
from pidnet_deploy.evaluation.gate import GATES, Gate
from pidnet_deploy.evaluation.label_check import check_labels
from pidnet_deploy.export.blocks import conv_blocks, pooled_convs
from pidnet_deploy.export.qdq import to_tensorrt_form
from pidnet_deploy.export.quantiser import Quantiser
from pidnet_deploy.imaging.frames import Frame
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.resize import network_input
from pidnet_deploy.runtime.segmenter import Segmenter

_MAX_IMAGES = 300  # ranges stop moving long before this
_MAX_HELD_OUT = 24
_MIN_LABELLED = 12  # on fewer held-out images, mIoU is noise
_RANKING_IMAGES = 2
# A few held-out images only estimate what others will show, so they must pass with room to spare.
_TARGET = Gate(min_agreement=0.985, max_class_loss=0.2, max_logit_error=0.14, max_miou_drop=0.4)


def to_int8(
    model: onnx.ModelProto, card: Card, dataset: Dataset, *, tensorrt: bool, progress: bool
) -> tuple[onnx.ModelProto, Calibration]:
    """Quantise a graph that ends at the logits. Blocks stay in FP32 as far as the gate needs."""
    samples = evenly_spaced(dataset.samples, _MAX_IMAGES)
    held_out = evenly_spaced(samples[1:], min(len(samples) // 5 or 1, _MAX_HELD_OUT))
    seen = [sample for sample in samples if sample not in held_out]
    with closing(bar("Calibrating", progress, seen, unit="image")) as shown:
        quantiser = Quantiser(model, _input_batches(shown, card))
    check = _HeldOutCheck(model, card, dataset, held_out)

    def attempt(convs: Sequence[str]) -> tuple[onnx.ModelProto, Comparison]:
        result = quantiser.quantise(convs)
        if tensorrt:
            to_tensorrt_form(result.graph)
        return result, check.compare(result)

    size_dependent = {name for group in pooled_convs(model.graph) for name in group}
    convs = [name for name in quantiser.convs if card.size or name not in size_dependent]
    result, found = attempt(convs)
    if _TARGET.failures(found) and not card.weights.random:
        blocks = [block for block in conv_blocks(model.graph) if block[0] in convs]
        ranked = _by_sensitivity(model, card, quantiser, blocks, seen, progress)
        floats = 0
        while _TARGET.failures(found) and floats < len(ranked) - 1:
            floats = min(max(floats + 1, floats * 3 // 2), len(ranked) - 1)
            convs = [name for block in ranked[floats:] for name in block]
            result, found = attempt(convs)
        if failures := GATES["int8"].failures(found):
            raise CheckError(
                f"INT8 misses its gate even with one block quantised ({'; '.join(failures)});"
                " calibrate on images like those that the model is for, or use FP16"
            )
    in_float = tuple(name for name in quantiser.convs if name not in convs)
    return result, Calibration(len(seen), len(held_out), found.agreement, found.miou_drop, in_float)


def _input_batches(samples: Iterable[Sample], card: Card) -> Iterator[NDArray[np.uint8]]:
    """Pre-process images as `Segmenter` does. A fixed batch is filled by repeating them."""
    size, batch = card.size or card.trained_size, card.batch or 1
    with closing(Workers(usable_cores())) as workers:
        frames = (Frame.of(sample.pixels()) for sample in samples)
        images = (network_input(f, Placement.fit(f.size, size), workers) for f in frames)
        while group := list(islice(images, batch if size else 1)):
            yield np.stack([group[index % len(group)] for index in range(batch)])


@contextmanager
def _segmenter(model: onnx.ModelProto, card: Card) -> Iterator[Segmenter]:
    """Open a graph that ends at the logits on ONNX Runtime, which runs both INT8 forms."""
    declare(model := copy.deepcopy(model), structs.replace(card, output="logits"))
    with TemporaryDirectory() as folder:
        write_bytes(file := Path(folder, "candidate.onnx"), model.SerializeToString())
        with Segmenter(file, backend="onnxruntime", device="cpu") as segmenter:
            yield segmenter


class _HeldOutCheck:
    """Compares graphs with the FP32 one, on images that calibration did not see."""

    def __init__(
        self, model: onnx.ModelProto, card: Card, dataset: Dataset, held_out: list[Sample]
    ) -> None:
        self._card = card
        images = tuple(sample._replace(annotation=None) for sample in held_out or dataset.samples)
        self._cases: Iterable[EvalImage] = EvalSet(
            replace(dataset, samples=images), card, DEFAULT_SIZE
        )
        if not held_out:  # the only image was calibrated on, so its mirror image is used
            self._cases = [replace(case, image=case.image[:, ::-1].copy()) for case in self._cases]
        self._expected = [prediction for _, prediction in self._predict(model)]
        if dataset.labelled and len(held_out) >= _MIN_LABELLED:
            with suppress(PidnetError):  # labels are optional, and may be of other classes
                cases = EvalSet(replace(dataset, samples=tuple(held_out)), card, DEFAULT_SIZE)
                scores = Confusion(len(card.classes))
                for case, expected in zip(cases, self._expected, strict=True):
                    assert case.labels is not None
                    scores.add(case.labels, expected.mask)
                check_labels(scores, card.classes, "FP32")
                self._cases = cases

    def compare(self, model: onnx.ModelProto) -> Comparison:
        card = self._card
        comparator = Comparator(card.classes, card.size or card.trained_size, card.output_stride)
        for (case, found), expected in zip(self._predict(model), self._expected, strict=True):
            comparator.add(found, expected, case.labels)
        return comparator.result()

    def _predict(self, model: onnx.ModelProto) -> Iterator[tuple[EvalImage, Prediction]]:
        cases, inputs = tee(self._cases)
        with _segmenter(model, self._card) as segmenter:
            results = segmenter.stream(case.image for case in inputs)
            for case, result in zip(cases, results, strict=True):
                yield case, Prediction(result.mask, result.logits if case.with_logits else None)


def _by_sensitivity(
    model: onnx.ModelProto,
    card: Card,
    quantiser: Quantiser,
    blocks: list[list[str]],
    seen: Sequence[Sample],
    progress: bool,
) -> list[list[str]]:
    """Order the blocks by the error that each causes when it alone is quantised, worst first."""
    images = [sample.pixels() for sample in evenly_spaced(seen, _RANKING_IMAGES)]

    def logits(graph: onnx.ModelProto) -> NDArray[np.float32]:
        with _segmenter(graph, card) as segmenter:
            return np.concatenate([segmenter.logits(image).ravel() for image in images])

    expected = logits(model)
    errors = {
        block[0]: np.square(logits(quantiser.quantise(block)) - expected).sum()
        for block in bar("Finding sensitive layers", progress, blocks, unit="block")
    }
    return sorted(blocks, key=lambda block: errors[block[0]], reverse=True)
