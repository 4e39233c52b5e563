"""From an FP32 graph and the user's images to an INT8 graph that is inside its gate."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress

import numpy as np
import onnx
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Calibration, Card
from pidnet_deploy.artifacts.onnx_file import LOGITS
from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.core.progress import bar
from pidnet_deploy.core.workers import Workers, usable_cores
from pidnet_deploy.data.labels import LabelReader, Labels
from pidnet_deploy.data.layouts import Dataset, Sample, spread
from pidnet_deploy.evaluation.comparison import Comparator, Comparison, Prediction
from pidnet_deploy.evaluation.confusion import Confusion
from pidnet_deploy.evaluation.gate import GATES, Gate
from pidnet_deploy.evaluation.label_check import check_labels
from pidnet_deploy.evaluation.session import open_session
from pidnet_deploy.export.qdq import to_tensorrt_form
from pidnet_deploy.export.quantiser import Quantiser
from pidnet_deploy.imaging.images import Pixels, to_pixels
from pidnet_deploy.imaging.mask import decode_mask
from pidnet_deploy.imaging.reference import Logits
from pidnet_deploy.imaging.resize import resize_into

_MOST_IMAGES = 300  # ranges stop moving long before this
_MOST_HELD_OUT = 24
_RANKING_IMAGES = 2
# A few held-out images only estimate what others will show, so they must pass with room to spare.
_AIM = Gate(min_agreement=0.985, max_class_loss=0.2, max_logit_error=0.14, max_miou_drop=0.4)
# Pooling counts its padding, so what these read changes severalfold with the image's size.
_SIZE_BOUND = ("pyramid.scales", "pyramid.mix", "pyramid.compress")


def to_int8(
    model: onnx.ModelProto, card: Card, dataset: Dataset, *, tensorrt: bool, progress: bool
) -> tuple[onnx.ModelProto, Calibration]:
    """Quantise a graph that ends at the logits. Blocks stay in FP32 as far as the gate needs."""
    samples = spread(dataset.samples, _MOST_IMAGES)
    held_out = spread(samples[1:], min(len(samples) // 5 or 1, _MOST_HELD_OUT))
    seen = [sample for sample in samples if sample not in held_out]
    with closing(_Feeder(card)) as feeder:
        steps = bar("Calibrating", progress, seen, unit="image")
        with closing(steps):
            quantiser = Quantiser(model, (batch for batch, _ in feeder.batches(_read(steps))))

        def quantise(convs: Sequence[str]) -> onnx.ModelProto:
            result = quantiser.quantise(convs)
            if tensorrt:
                to_tensorrt_form(result.graph)
            return result

        convs = [name for name in quantiser.convs if card.size or not name.startswith(_SIZE_BOUND)]
        check = _Check(feeder, model, dataset, held_out, seen[0])
        result = quantise(convs)
        found = check(result)
        if _AIM.failures(found) and not card.weights.random:
            ranked = _by_sensitivity(feeder, model, quantiser, convs, seen, progress)
            floats = 0
            while _AIM.failures(found) and floats < len(ranked) - 1:
                floats = min(max(floats + 1, floats * 3 // 2), len(ranked) - 1)
                convs = [name for block in ranked[floats:] for name in block]
                result = quantise(convs)
                found = check(result)
            if failures := GATES["int8"].failures(found):
                raise CheckError(
                    f"INT8 misses its gate even with one block quantised ({'; '.join(failures)});"
                    " calibrate on images like those that the model is for, or use FP16"
                )
    in_float = tuple(name for name in quantiser.convs if name not in convs)
    return result, Calibration(len(seen), len(held_out), found.agreement, found.miou_drop, in_float)


def _read(samples: Sequence[Sample]) -> Iterator[Pixels]:
    return (to_pixels(sample.image) for sample in samples)


class _Feeder:
    """Brings images to a graph just as `Segmenter` would."""

    def __init__(self, card: Card) -> None:
        self.card, self._workers = card, Workers(usable_cores())

    def batches(self, images: Iterator[Pixels]) -> Iterator[tuple[NDArray[np.uint8], list[Pixels]]]:
        """Yield each input, and the images in it. A fixed batch is filled by repeating them."""
        batch = self.card.batch or 1
        for first in images:
            more = zip(range(batch - 1 if self.card.size else 0), images, strict=False)
            group = [first, *(image for _, image in more)]
            pixels = np.empty((batch, *(self.card.size or first.shape[:2]), 3), np.uint8)
            for index, slot in enumerate(pixels):
                resize_into(group[index % len(group)], slot, False, self._workers)
            yield pixels, group

    def logits(
        self, model: onnx.ModelProto, images: Iterator[Pixels]
    ) -> Iterator[tuple[Pixels, Logits]]:
        """Run a graph on a stock runtime."""
        run = open_session(model.SerializeToString())
        for pixels, group in self.batches(images):
            yield from zip(group, run(pixels)[LOGITS], strict=False)

    def predict(self, model: onnx.ModelProto, images: Iterator[Pixels]) -> Iterator[Prediction]:
        """Return the logits, with the masks at the images' own sizes."""
        for image, logits in self.logits(model, images):
            mask = decode_mask(logits, image.shape[:2], self.card.align_corners, self._workers)
            yield Prediction(mask, logits)

    def close(self) -> None:
        self._workers.close()


class _Check:
    """Compares a graph with FP32, on images that calibration never saw."""

    def __init__(
        self,
        feeder: _Feeder,
        model: onnx.ModelProto,
        dataset: Dataset,
        held_out: list[Sample],
        only: Sample,
    ) -> None:
        self._feeder = feeder
        self._images: Callable[[], Iterator[Pixels]] = lambda: _read(held_out)
        if not held_out:  # all that a single image can offer is its mirror image
            self._images = lambda: (np.ascontiguousarray(image[:, ::-1]) for image in _read([only]))
        self._expected = list(feeder.predict(model, self._images()))
        self._labels: Sequence[Labels | None] = [None] * len(self._expected)
        card = feeder.card
        if dataset.labelled and len(held_out) >= _MOST_HELD_OUT // 2:  # fewer give mIoU as noise
            with suppress(PidnetError):  # labels are not needed, and may be of other classes
                reader = LabelReader(dataset, dict(zip(card.classes, card.palette, strict=True)))
                labels = [reader.read_pair(sample)[1] for sample in held_out]
                scores = Confusion(len(card.classes))
                for truth, expected in zip(labels, self._expected, strict=True):
                    scores.add(truth, expected.mask)
                check_labels(scores, card.classes, "FP32")
                self._labels = labels

    def __call__(self, model: onnx.ModelProto) -> Comparison:
        card = self._feeder.card
        comparator = Comparator(card.classes, card.size, card.output_stride)
        found = self._feeder.predict(model, self._images())
        for image in zip(found, self._expected, self._labels, strict=True):
            comparator.add(*image)
        return comparator.result()


def _by_sensitivity(
    feeder: _Feeder,
    model: onnx.ModelProto,
    quantiser: Quantiser,
    convs: Sequence[str],
    seen: Sequence[Sample],
    progress: bool,
) -> list[list[str]]:
    """Order the blocks by the error that each causes when it alone is quantised, worst first."""
    blocks = defaultdict(list)
    for name in convs:
        blocks[re.sub(r"^(stem\.[01]$|(?:stem\.\d|context\d)\.\d|\w+).*", r"\1", name)].append(name)
    images = list(_read(spread(seen, _RANKING_IMAGES)))
    expected = [logits for _, logits in feeder.logits(model, iter(images))]
    errors = {}
    for block in bar("Finding sensitive layers", progress, blocks, unit="block"):
        found = feeder.logits(quantiser.quantise(blocks[block]), iter(images))
        errors[block] = sum(
            np.square(a - b).sum() for (_, a), b in zip(found, expected, strict=True)
        )
    return [blocks[block] for block in sorted(blocks, key=errors.__getitem__, reverse=True)]
