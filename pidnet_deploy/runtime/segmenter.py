"""`Segmenter`, the public interface for running a model."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from pidnet_deploy.artifacts.card import Card, Precision, Size
from pidnet_deploy.artifacts.classes import ClassList, rename_classes
from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.core.files import PathLike
from pidnet_deploy.core.limits import MAX_BATCH, MAX_PIXELS, checked_size
from pidnet_deploy.imaging.images import ImageLike, Pixels
from pidnet_deploy.imaging.reference import NOT_FINITE, Logits
from pidnet_deploy.models.named import locate
from pidnet_deploy.runtime.base import HostModel, PhaseTimer
from pidnet_deploy.runtime.gpu.driver import FORKED, lost_in_fork
from pidnet_deploy.runtime.model_file import ModelFile
from pidnet_deploy.runtime.pipeline import CLOSED, Pending, Pipeline
from pidnet_deploy.runtime.result import Result, sample_rows
from pidnet_deploy.runtime.select import compile_model


class Segmenter:
    """Images in, masks out. One instance can be shared between threads, and pickled.

    Args:
        model: A plan, an ONNX file, a checkpoint or a weights name.
        backend: By default the fastest one installed that keeps the file's precision.
        device: "cpu", "cuda" or "cuda:N".
        precision: The arithmetic to use. It is an error if no backend offers it.
        threads: By default every core that the process may use.
        size: For a checkpoint or a dynamic file, a (height, width) to resize images to.
        variant: Chooses among named weights.
        classes: The class names, a file of them, or the name of a built-in list.
        progress: Show a bar on stderr while weights download or GPU kernels compile.
    """

    _pipeline: Pipeline[Any] | None  # None once closed

    def __init__(
        self,
        model: PathLike,
        *,
        backend: str | None = None,
        device: str | int | None = None,
        precision: Precision | None = None,
        threads: int | None = None,
        size: Size | None = None,
        variant: str | None = None,
        classes: ClassList | None = None,
        progress: bool = False,
    ) -> None:
        file = ModelFile(locate(model, variant, progress=progress))
        compiled = compile_model(file, backend, device, precision, threads, size, progress)
        self.kind, self.path = file.kind, file.path
        self.sha256 = file.source.weights.sha256  # of that file
        self.card: Card = rename_classes(compiled.card, classes)
        self.backend: str = compiled.backend
        self.device: str = compiled.device
        self.precision: Precision = compiled.precision
        self.size: Size | None = compiled.size
        # What unpickling needs, perhaps in another working directory and with other cores.
        self._location = model if file.source.weights.path is None else file.path.absolute()
        self._variant, self._given_threads = variant, threads
        self._start(compiled)

    @property
    def classes(self) -> tuple[str, ...]:
        """Return the name of each id."""
        return self.card.classes

    def predict(
        self, image: ImageLike, *, bgr: bool = False, timer: PhaseTimer | None = None
    ) -> Result:
        """Segment a path, a PIL image or a uint8 array. `bgr` is for OpenCV's arrays."""
        pipeline = self._live_pipeline()
        pixels = self._accept(image, bgr)
        rows = sample_rows(pixels) if isinstance(pixels, np.ndarray) else None
        return Result(pipeline.segment([pixels], bgr, timer)[0], pixels, self.card, bgr, rows)

    def predict_batch(self, images: Iterable[ImageLike], *, bgr: bool = False) -> list[Result]:
        """Segment several images, in as few calls of the network as the engine allows."""
        max_batch = self._live_pipeline().model.max_batch or MAX_BATCH
        return list(self._run(images, bgr, max_batch, streaming=False))

    def stream(self, frames: Iterable[ImageLike], *, bgr: bool = False) -> Iterator[Result]:
        """Yield a result for each frame, in order, with the work on neighbours overlapped.

        This reads a few frames ahead, and the source may reuse its array. If the source fails, or
        a frame is refused, the results of all earlier frames come first.
        """
        return self._run(frames, bgr, self._live_pipeline().card.batch or 1, streaming=True)

    def logits(self, image: ImageLike, *, bgr: bool = False) -> Logits:
        """Return (classes, height, width) scores, at the input's size over `card.output_stride`."""
        logits = self._live_pipeline().logits(self._accept(image, bgr), bgr)
        if not np.isfinite(logits).all():
            raise CheckError(NOT_FINITE)
        return logits

    def buffer(self, height: int, width: int) -> Pixels:
        """Return an image array to fill. It is pinned where that saves the engine a copy."""
        return self._live_pipeline().buffer(checked_size((height, width)))

    def close(self) -> None:
        """Release threads and memory. Results stay valid, and calls in progress finish or raise."""
        pipeline, self._pipeline = self._pipeline, None
        if pipeline is not None:
            pipeline.close()

    def __enter__(self) -> "Segmenter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        if self._pipeline is None:
            raise PidnetError(f"{CLOSED}, so it cannot be pickled or copied")
        return vars(self) | {"_pipeline": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Open the same file again, with the backend, device and precision that were chosen."""
        vars(self).update(state)
        source = locate(self._location, self._variant)
        if source.weights.sha256 != self.sha256:
            raise PidnetError(f"{self._location} has changed since this Segmenter opened it")
        options = self.backend, self.device, self.precision, self._given_threads, self.size
        self._start(compile_model(ModelFile(source), *options))

    def __repr__(self) -> str:
        return f"<Segmenter {self.path}: {self.backend} on {self.device}, {self.precision}>"

    def _start(self, model: Any) -> None:
        self.threads: int = model.options.threads
        if isinstance(model, HostModel):
            from pidnet_deploy.runtime.host import HostPipeline  # Numba is slow to import

            self._pipeline = HostPipeline(model)
        else:
            from pidnet_deploy.runtime.gpu.pipeline import GpuPipeline

            self._pipeline = GpuPipeline(model)

    def _live_pipeline(self) -> Pipeline[Any]:
        """Return the pipeline, or say why it cannot be used."""
        if (pipeline := self._pipeline) is None:
            raise PidnetError(CLOSED)
        if self.device != "cpu" and lost_in_fork():
            raise PidnetError(FORKED)
        return pipeline

    def _accept(self, image: ImageLike, bgr: bool) -> Pixels:
        if bgr and (isinstance(image, str | os.PathLike) or hasattr(image, "getbands")):
            raise PidnetError("bgr=True is for arrays; files and PIL images are always RGB")
        return self._live_pipeline().accept(image)

    def _run(
        self, frames: Iterable[ImageLike], bgr: bool, max_batch: int, *, streaming: bool
    ) -> Iterator[Result]:
        single = isinstance(frames, str) or getattr(frames, "ndim", 4) != 4
        if single or not (isinstance(frames, Iterable) or hasattr(frames, "__getitem__")):
            raise PidnetError("pass a list or an iterator of images; use predict() for just one")
        in_flight: deque[tuple[list[Pixels], Pending]] = deque()

        def collect_oldest() -> list[Result]:
            images, pending = in_flight.popleft()
            pairs = zip(pending.result(), images, strict=True)
            return [Result(mask, image, self.card, bgr) for mask, image in pairs]

        max_in_flight = self._live_pipeline().max_in_flight
        batches, failure = self._batches(frames, bgr, max_batch), None
        try:
            while True:
                try:
                    if (images := next(batches, None)) is None:
                        break
                    in_flight.append((images, self._live_pipeline().submit(images, bgr, streaming)))
                except Exception as error:
                    failure = error
                    break
                if len(in_flight) == max_in_flight:
                    yield from collect_oldest()
            while in_flight:
                yield from collect_oldest()
            if failure:
                raise failure
        finally:  # the caller may have stopped early
            for _, pending in in_flight:
                with suppress(PidnetError):
                    pending.cancel()

    def _batches(
        self, frames: Iterable[ImageLike], bgr: bool, max_batch: int
    ) -> Iterator[list[Pixels]]:
        """Group neighbouring frames that the network can take in one call."""
        batch: list[Pixels] = []
        try:
            for frame in frames:
                image = self._live_pipeline().snapshot(self._accept(frame, bgr), max_batch > 1)
                if batch and not self.size and image.shape != batch[0].shape:
                    yield batch
                    batch = []
                batch.append(image)
                height, width = self.size or image.shape[:2]
                if len(batch) >= min(max_batch, MAX_PIXELS // (height * width)):
                    yield batch
                    batch = []
        except Exception:
            if batch:
                yield batch
            raise
        if batch:
            yield batch
