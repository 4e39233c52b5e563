"""Measuring a pruned network as it would be deployed: its latency and its accuracy."""

from contextlib import ExitStack, closing
from pathlib import Path

from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Size, Weights
from pidnet_deploy.compression.images import Images
from pidnet_deploy.compression.settings import Settings
from pidnet_deploy.core.devices import parse_device
from pidnet_deploy.data.dataset import evenly_spaced
from pidnet_deploy.evaluation.comparison import compare
from pidnet_deploy.evaluation.compression_results import Footprint, Trial
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.evaluation.label_check import check_labels
from pidnet_deploy.evaluation.performance import time_predict
from pidnet_deploy.evaluation.predictors import CachedBaseline, open_baseline
from pidnet_deploy.evaluation.runners import Baseline, Runner
from pidnet_deploy.export import export_onnx
from pidnet_deploy.export.engines import build_engine
from pidnet_deploy.models import save_model
from pidnet_deploy.models.network import Network
from pidnet_deploy.runtime.gpu.driver import open_gpu
from pidnet_deploy.runtime.segmenter import Segmenter

_SECONDS = 1.5  # for timing each network
_CALIBRATION_IMAGES = 60
_DECODED_BYTES = 2**28  # of held-out images to keep in memory
_LABEL_CHECK_IMAGES = 24


class Judge:
    """Holds the original network open, and the baseline's masks, until `stack` closes."""

    def __init__(
        self,
        original: Network,
        images: Images,
        size: Size,
        settings: Settings,
        folder: Path,
        stack: ExitStack,
    ) -> None:
        self._settings, self._size = settings, size
        self._folder = folder
        if settings.backend == "tensorrt":  # a plan can be built with no GPU, but not timed
            open_gpu(parse_device(settings.device or 0) or 0)
        train = images.train
        self._calibration = train.subset(evenly_spaced(train.samples, _CALIBRATION_IMAGES))
        self._examples = EvalSet(images.held_out, original.card, size, _DECODED_BYTES)
        self._original = stack.enter_context(closing(self._open(original, "original")))

        # With another hash in the card, a baseline gives only its masks.
        card = replace(original.card, weights=Weights("pruned", ""))
        file, threads = self._folder / "original.safetensors", settings.threads
        device = self._original.segmenter.device
        with closing(Baseline(Segmenter(file, size=size, device=device), file, card)) as teacher:
            for split in (split for split in (train, images.held_out) if split.labelled):
                some = split.subset(evenly_spaced(split.samples, _LABEL_CHECK_IMAGES))
                scores = compare(examples := EvalSet(some, card, size), teacher, teacher).baseline
                check_labels(scores, examples.names, original.card.weights.name)
            baseline = teacher
            if settings.against is not None:
                baseline = open_baseline(
                    settings.against, card, size, device, own_weights=False, threads=threads
                )
            self._baseline = CachedBaseline(baseline, self._examples)

    def trial(self, model: Network, footprint: Footprint, recovered: bool, minutes: float) -> Trial:
        """Time a network in turns with the original, and compare it with the baseline."""
        with closing(self._open(model, "pruned")) as runner:
            comparison = compare(self._examples, runner, self._baseline).result()
            runners, frames = [runner, self._original], self._examples.timing_images
            latency, original = time_predict(runners, frames, _SECONDS)
            if recovered and 0.95 < original.p50 / latency.p50 / (self._settings.speedup or 1) < 1:
                latency, original = time_predict(runners, frames, 2 * _SECONDS)  # it may be noise
        segmenter = runner.segmenter
        return Trial(
            footprint=footprint,
            recovered=recovered,
            minutes=minutes,
            backend=segmenter.backend,
            device=segmenter.device,
            precision=segmenter.precision,
            threads=segmenter.threads,
            latency_ms=latency,
            original_ms=original,
            comparison=comparison,
        )

    def _open(self, model: Network, name: str) -> Runner:
        """Build whichever file the backend and the precision need, and load it."""
        settings, file = self._settings, self._folder / f"{name}.safetensors"
        save_model(model, file)
        calib = self._calibration if settings.precision == "int8" else None
        if calib or settings.backend == "tensorrt":
            file = export_onnx(
                model,
                file.with_suffix(".onnx"),
                size=self._size,
                precision="int8" if calib else "fp32",
                calib=calib,
            ).path
        if settings.backend == "tensorrt":
            file = build_engine(file, precision=settings.precision, device=settings.device).path  # type: ignore[arg-type]
        segmenter = Segmenter(
            file,
            backend=settings.backend,
            device=settings.device,
            precision=settings.precision,
            threads=settings.threads,
            size=self._size,
        )
        return Runner(segmenter, file)
