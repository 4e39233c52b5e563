"""The one way to run a model."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np

from pidnet_deploy.artifacts.card import Card, Precision, Size
from pidnet_deploy.artifacts.classes import ClassList, rename_classes
from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.core.files import PathLike
from pidnet_deploy.core.limits import MAX_BATCH, MAX_PIXELS, checked_size
from pidnet_deploy.imaging.images import ImageLike, Mask, Pixels
from pidnet_deploy.imaging.reference import NOT_FINITE, Logits
from pidnet_deploy.models.named import locate
from pidnet_deploy.runtime.artefact import Artefact
from pidnet_deploy.runtime.base import Engine, PhaseTimer
from pidnet_deploy.runtime.result import Result, sample_rows
from pidnet_deploy.runtime.select import open_engine


class Segmenter:
    """Images in, masks out. One instance can be shared between threads.

    Args:
        model: A plan, an ONNX file, a checkpoint or a weights name.
        backend: By default the fastest one installed that keeps the file's precision.
        device: "cpu", "cuda" or "cuda:N".
        precision: The arithmetic to use. One that cannot be had is an error.
        threads: By default every core that the process may use.
        size: For a checkpoint or a dynamic file, a (height, width) to resize images to.
        variant: Chooses among named weights.
        classes: The class names, a file of them, or the name of a built-in list.
        progress: Show a bar on stderr while weights download or GPU kernels compile.
    """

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
        artefact = Artefact(locate(model, variant, progress=progress))
        engine = open_engine(artefact, backend, device, precision, threads, size, progress)
        self._open: Engine | None = engine
        self.kind, self.path = artefact.kind, artefact.path
        self.sha256 = artefact.source.weights.sha256  # of that file
        self.card: Card = rename_classes(engine.card, classes)
        self.backend: str = engine.backend
        self.device: str = engine.device
        self.precision: Precision = engine.precision
        self.size: Size | None = engine.size
        self.threads: int = engine.workers.count

    @property
    def classes(self) -> tuple[str, ...]:
        """Return the name of each id."""
        return self.card.classes

    def predict(
        self, image: ImageLike, *, bgr: bool = False, timer: PhaseTimer | None = None
    ) -> Result:
        """Segment a path, a PIL image or a uint8 array. `bgr` is for OpenCV's arrays."""
        engine = self._engine
        pixels = self._accept(image, bgr)
        rows = sample_rows(pixels) if isinstance(pixels, np.ndarray) else None
        return Result(engine.segment([pixels], bgr, timer)[0], pixels, self.card, bgr, rows)

    def predict_batch(self, images: Iterable[ImageLike], *, bgr: bool = False) -> list[Result]:
        """Segment several images, in as few calls of the network as the engine allows."""
        return list(self._run(images, bgr, self._engine.most_images or MAX_BATCH, streaming=False))

    def stream(self, frames: Iterable[ImageLike], *, bgr: bool = False) -> Iterator[Result]:
        """Yield a result for each frame, in order, with the work on neighbours overlapped.

        This reads a few frames ahead, and the source may reuse its array. If the source fails, or
        a frame is refused, the results of all earlier frames come first.
        """
        engine = self._engine
        return self._run(frames, bgr, engine.card.batch or 1, streaming=True)

    def logits(self, image: ImageLike, *, bgr: bool = False) -> Logits:
        """Return the (classes, height, width) scores, at 1/8 of the network's input size."""
        logits = self._engine.scores(self._accept(image, bgr), bgr)
        if not np.isfinite(logits).all():
            raise CheckError(NOT_FINITE)
        return logits

    def buffer(self, height: int, width: int) -> Pixels:
        """Return an image array to fill. It is pinned where that saves the engine a copy."""
        return self._engine.buffer(checked_size((height, width)))

    def close(self) -> None:
        """Release the engine. Results stay valid."""
        engine, self._open = self._open, None
        if engine is not None:
            engine.close()

    def __enter__(self) -> "Segmenter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Segmenter {self.path}: {self.backend} on {self.device}, {self.precision}>"

    @property
    def _engine(self) -> Engine:
        if self._open is None:
            raise PidnetError("this Segmenter is closed")
        return self._open

    def _accept(self, image: ImageLike, bgr: bool) -> Pixels:
        if bgr and (isinstance(image, str | os.PathLike) or hasattr(image, "getbands")):
            raise PidnetError("bgr=True is for arrays; files and PIL images are always RGB")
        return self._engine.accept(image)

    def _run(
        self, frames: Iterable[ImageLike], bgr: bool, most: int, *, streaming: bool
    ) -> Iterator[Result]:
        single = isinstance(frames, str) or getattr(frames, "ndim", 4) != 4
        if single or not (isinstance(frames, Iterable) or hasattr(frames, "__getitem__")):
            raise PidnetError("pass a list or an iterator of images; use predict() for just one")
        under_way: deque[tuple[list[Pixels], Callable[[], list[Mask]]]] = deque()

        def oldest() -> list[Result]:
            images, finish = under_way.popleft()
            pairs = zip(finish(), images, strict=True)
            return [Result(mask, image, self.card, bgr) for mask, image in pairs]

        batches, failure = self._batches(frames, bgr, most), None
        try:
            while True:
                try:
                    if (images := next(batches, None)) is None:
                        break
                    begin = self._engine.begin_next if streaming else self._engine.begin
                    under_way.append((images, begin(images, bgr)))
                except Exception as error:
                    failure = error
                    break
                if len(under_way) == self._engine.depth:
                    yield from oldest()
            while under_way:
                yield from oldest()
            if failure:
                raise failure
        finally:  # the caller stopped early: the engine must be done with these arrays
            while under_way:
                with suppress(PidnetError):
                    oldest()

    def _batches(self, frames: Iterable[ImageLike], bgr: bool, most: int) -> Iterator[list[Pixels]]:
        """Group neighbouring frames that the network can take in one call."""
        batch: list[Pixels] = []
        try:
            for frame in frames:
                image = self._engine.hold(self._accept(frame, bgr), most > 1)
                if batch and not self.size and image.shape != batch[0].shape:
                    yield batch
                    batch = []
                batch.append(image)
                height, width = self.size or image.shape[:2]
                if len(batch) >= min(most, MAX_PIXELS // (height * width)):
                    yield batch
                    batch = []
        except Exception:
            if batch:
                yield batch
            raise
        if batch:
            yield batch
