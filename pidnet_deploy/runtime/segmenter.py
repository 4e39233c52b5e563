"""`Segmenter`, the public interface for running a model."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from pidnet_deploy.artifacts.card import ORIGINAL, Card, Precision, Size, SizeOption
from pidnet_deploy.artifacts.classes import ClassList, rename_classes
from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.core.files import PathLike
from pidnet_deploy.core.limits import MAX_BATCH, checked_size
from pidnet_deploy.imaging.bit_depth import check_bits
from pidnet_deploy.imaging.frames import Format, Frame, Matrix, Roi
from pidnet_deploy.imaging.images import ImageLike, Pixels
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.reference import NOT_FINITE, Logits
from pidnet_deploy.models.named import locate
from pidnet_deploy.runtime.base import HostModel, PhaseTimer
from pidnet_deploy.runtime.batching import group, overlap
from pidnet_deploy.runtime.gpu.driver import FORKED, lost_in_fork
from pidnet_deploy.runtime.inputs import FrameOptions
from pidnet_deploy.runtime.model_file import ModelFile
from pidnet_deploy.runtime.pipeline import CLOSED, Output, Pipeline, Request
from pidnet_deploy.runtime.result import Result, sample_rows
from pidnet_deploy.runtime.select import compile_model
from pidnet_deploy.runtime.smoothing import Smoother
from pidnet_deploy.runtime.tiles import tile_size, tiled_logits


class Segmenter:
    """Images in, masks out. One instance can be shared between threads, and pickled.

    Args:
        model: A plan, an ONNX file, a checkpoint or a weights name.
        backend: By default the fastest one installed that keeps the file's precision.
        device: "cpu", "cuda" or "cuda:N".
        precision: The arithmetic to use. It is an error if no backend offers it.
        threads: By default every core that the process may use.
        size: For a checkpoint or a dynamic file, the network's (height, width), or "original" for
            each image's own. By default the size that the weights were trained at, if it is known.
        tile: Keep each image's scale, and run it as overlapping tiles of the network's size.
        bits: The depth of the data in 16-bit files and arrays, from 8 to 16.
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
        size: SizeOption = None,
        tile: bool = False,
        bits: int | None = None,
        variant: str | None = None,
        classes: ClassList | None = None,
        progress: bool = False,
    ) -> None:
        check_bits(bits)
        if not isinstance(tile, bool):
            raise PidnetError(f"tile is True or False, not {tile!r}; size sets the tiles' size")
        if tile and isinstance(size, str):
            raise PidnetError("tiles keep the image's scale already; give their size, or none")
        file = ModelFile(locate(model, variant, progress=progress))
        compiled = compile_model(file, backend, device, precision, threads, size, progress)
        self.kind, self.path = file.kind, file.path
        self.sha256 = file.source.weights.sha256  # of that file
        self.card: Card = rename_classes(compiled.card, classes)
        self.backend: str = compiled.backend
        self.device: str = compiled.device
        self.precision: Precision = compiled.precision
        self.size: Size | None = compiled.size
        self.tile, self.bits = tile, bits
        if tile and not size:
            self.size = tile_size(self.card)
        # What unpickling needs, perhaps in another working directory and with other cores.
        self._location = model if file.source.weights.path is None else file.path.absolute()
        self._variant, self._given_threads = variant, threads
        self._start(compiled)

    @property
    def classes(self) -> tuple[str, ...]:
        """Return the name of each id."""
        return self.card.classes

    def predict(
        self,
        image: ImageLike,
        *,
        bgr: bool = False,
        format: Format | None = None,
        matrix: Matrix | None = None,
        full_range: bool = False,
        roi: Roi | None = None,
        timer: PhaseTimer | None = None,
    ) -> Result:
        """Segment a path, a PIL image or an array.

        Args:
            image: An array is uint8, or uint16 if this Segmenter has `bits`.
            bgr: For OpenCV's arrays; the same as `format="bgr"`.
            format: "rgb", "bgr", "nv12", "yuyv" or "i420".
            matrix: A YUV frame's colour matrix: "bt601" (the default), "bt709" or "bt2020".
            full_range: Whether its values span 0 to 255, and not Y 16 to 235.
            roi: (x, y, width, height). The result is that of the image cropped to this.
            timer: Gets the time of each phase.
        """
        pipeline = self._live_pipeline()
        options = FrameOptions.of(bgr, format, matrix, full_range, roi)
        frame = options.read(image, self.bits, pipeline)
        rows = None if frame.on_gpu else sample_rows(frame)
        if self.tile:
            output = self._decoded(frame, self._tiled(frame))
        else:
            [output] = pipeline.segment(Request([frame], self.size), timer)
        return Result(*output, frame, self.card, self.threads, rows)

    def predict_batch(self, images: Iterable[ImageLike], **options: Any) -> list[Result]:
        """Segment several images, in as few calls of the network as the engine allows.

        The options are those of `predict`.
        """
        max_batch = self._live_pipeline().model.max_batch or MAX_BATCH
        return list(self._results(images, FrameOptions.of(**options), max_batch, None, False))

    def stream(
        self,
        frames: Iterable[ImageLike],
        *,
        smooth: bool | float = False,
        read_ahead: bool = True,
        **options: Any,
    ) -> Iterator[Result]:
        """Yield a result for each frame, in order, with the work on neighbours overlapped.

        The source may reuse its array. If it fails, or a frame is refused, the results of all
        earlier frames come first.

        Args:
            frames: Images, as for `predict`.
            smooth: Lessens flicker in video. A number is the most that a logit is moved.
            read_ahead: If false, each result comes before the next frame is read.
            options: Those of `predict`.
        """
        max_batch = (self._live_pipeline().card.batch or 1) if read_ahead else None
        smoother = None if smooth is False or smooth is None else Smoother(smooth)
        return self._results(frames, FrameOptions.of(**options), max_batch, smoother, read_ahead)

    def logits(self, image: ImageLike, **options: Any) -> Logits:
        """Return `predict(image, **options).logits`, without making the mask."""
        _, logits, placement = self.logits_at(image, self.size, **options)
        height, width = self.card.logits_size(placement.content)
        return logits[:, :height, :width]

    def logits_at(self, image: ImageLike, size: Size | None, **options: Any) -> Output:
        """Run a dynamic model at another size. Return all its logits, and the image's place."""
        pipeline = self._live_pipeline()
        frame = FrameOptions.of(**options).read(image, self.bits, pipeline)
        request = Request([frame], size, masks=False)
        output = self._tiled(frame) if self.tile else pipeline.segment(request, None)[0]
        if not np.isfinite(output.logits).all():
            raise CheckError(NOT_FINITE)
        return output

    def time_network(self, image: ImageLike, count: int) -> float:
        """Return the seconds of `count` runs of the network, with no transfers and no mask."""
        pipeline = self._live_pipeline()
        frame = FrameOptions.of().read(image, self.bits, pipeline)
        return pipeline.repeat_network(Request([frame], self.size), count)

    def buffer(self, height: int, width: int, format: Format = "rgb") -> Pixels:
        """Return an array to fill with a frame. It is pinned where that saves the engine a copy."""
        height, width = checked_size((height, width))
        planar = height * 3 // 2, width
        shapes = {"nv12": planar, "i420": planar, "yuyv": (height, width, 2)}
        format = FrameOptions.of(format=format).format
        if format in shapes and (width % 2 or (height % 2 and format != "yuyv")):
            raise PidnetError(f"{format.upper()} needs even sides, not {height}x{width}")
        shape = shapes.get(format, (height, width, 3))
        return self._live_pipeline().buffer(shape)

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
        options = self.backend, self.device, self.precision, self._given_threads
        self._start(compile_model(ModelFile(source), *options, self.size or ORIGINAL))

    def __repr__(self) -> str:
        return f"<Segmenter {self.path}: {self.backend} on {self.device}, {self.precision}>"

    def _start(self, model: Any) -> None:
        self.threads: int = model.options.threads
        if isinstance(model, HostModel):
            from pidnet_deploy.runtime.host import HostPipeline  # LLVM is slow to import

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

    def _tiled(self, frame: Frame) -> Output:
        """Return a frame's logits at its own scale, and no mask."""
        assert self.size
        max_batch = self._live_pipeline().card.batch or 1

        def run(tiles: list[Frame]) -> Iterator[Logits]:
            batches = group(tiles, self.size, max_batch)
            requests = (Request(batch, self.size, masks=False, scaled=False) for batch in batches)
            outputs = overlap(self._live_pipeline, requests, streaming=len(tiles) > max_batch)
            return (output.logits for _, output in outputs)

        logits = tiled_logits(frame, self.size, self.card, run)
        return Output(None, logits, Placement.fit(frame.size, None))

    def _decoded(self, frame: Frame, output: Output) -> Output:
        _, logits, placement = output
        return output._replace(mask=self._live_pipeline().decode(frame, logits, placement))

    def _results(
        self,
        images: Iterable[ImageLike],
        options: FrameOptions,
        max_batch: int | None,
        smoother: Smoother | None,
        streaming: bool,
    ) -> Iterator[Result]:
        """With no `max_batch`, run one frame at a time."""
        axes = {"nv12": 3, "i420": 3}.get(options.format, 4)  # of an array of frames
        single = isinstance(images, str) or getattr(images, "ndim", axes) != axes
        if single or not (isinstance(images, Iterable) or hasattr(images, "__getitem__")):
            raise PidnetError("pass a list or an iterator of images; use predict() for just one")

        def read(image: ImageLike) -> Frame:
            pipeline = self._live_pipeline()
            frame = options.read(image, self.bits, pipeline)
            if isinstance(image, Frame | str | os.PathLike):  # which nobody will overwrite
                return frame
            return pipeline.snapshot(frame, (max_batch or 1) > 1 and not self.tile)

        frames, masks = map(read, images), smoother is None
        requests = (
            Request(batch, self.size, masks) for batch in group(frames, self.size, max_batch or 1)
        )
        outputs: Generator[tuple[Frame, Output], None, None]
        if self.tile:
            outputs = ((frame, self._tiled(frame)) for frame in frames)
        elif max_batch is None:
            outputs = ((r.frames[0], self._live_pipeline().segment(r, None)[0]) for r in requests)
        else:
            outputs = overlap(self._live_pipeline, requests, streaming)
        with closing(outputs):
            for frame, output in outputs:
                if smoother:
                    output = output._replace(logits=smoother.add(output.logits, output.placement))
                if output.mask is None:
                    output = self._decoded(frame, output)
                yield Result(*output, frame, self.card, self.threads)
