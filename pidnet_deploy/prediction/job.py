"""One run of `pidnet-predict`: decoding, the network and encoding, overlapped on threads."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.core.progress import bar
from pidnet_deploy.core.workers import usable_cores
from pidnet_deploy.imaging.frames import Frame, Roi
from pidnet_deploy.prediction.outputs import Outputs, Target
from pidnet_deploy.prediction.records import RecordFormat
from pidnet_deploy.prediction.sources import Source
from pidnet_deploy.prediction.threads import BackgroundReader, BoundedExecutor, prefetch
from pidnet_deploy.prediction.video_reader import SourceError, VideoFrame, VideoReader
from pidnet_deploy.prediction.video_writer import VideoWriter
from pidnet_deploy.report.summaries import prediction_summary
from pidnet_deploy.runtime.result import Result
from pidnet_deploy.runtime.segmenter import Segmenter

Item = TypeVar("Item")
_log = logging.getLogger(__name__)
_MAX_THREADS = 8  # for reading, and again for writing


@dataclass
class Job:
    """Segments a list of inputs. A bad one is reported to `on_error`, and the others go on."""

    segmenter: Segmenter
    outputs: Outputs
    on_error: Callable[[PidnetError], None]
    masks: bool
    overlay: bool
    progress: bool
    legend: bool = False
    roi: Roi | None = None
    smooth: bool | float = False
    records: RecordFormat | None = None
    on_record: Callable[[bytes], object] = len  # gets each line of JSON, in order

    def __post_init__(self) -> None:
        self._threads = min(max(usable_cores() // 2, 1), _MAX_THREADS)
        self._counts = {"image": 0, "frame": 0}
        self._live, self._dropped = False, 0  # whether any source is live, and its skipped frames
        self.written: list[Path] = []  # the first few files
        self._started = 0.0  # the time of the first mask

    def run(self, sources: Sequence[Source]) -> None:
        """Write every input's files. The counts hold even if this is interrupted."""
        targets, self._live = self.outputs.targets(sources), any(s.live for s in sources)
        self._run_images([target for target in targets if target.source.kind == "image"])
        for target in targets:
            if target.source.kind != "image":
                try:
                    self._run_video(target)
                except SourceError as error:
                    self.on_error(error)

    def finish(self) -> str:
        """Make sure that the legend is written, and return the lines that summarise the run."""
        if not self.written:
            return ""
        seconds = time.perf_counter() - self._started
        self.outputs.write_legend()
        figures = self._counts, seconds, self._dropped if self._live else None
        return prediction_summary(self.segmenter, *figures, self.written, self.outputs.legend)

    def _run_images(self, targets: list[Target]) -> None:
        reads = prefetch(
            partial(Target.read_image, bits=self.segmenter.bits), targets, self._threads
        )
        meter = bar("Segmenting", self.progress and bool(targets), total=len(targets), unit="image")

        def images() -> Iterator[tuple[Target, Frame]]:
            for target, read in reads:
                meter.update()
                try:
                    yield target, read.result()
                except PidnetError as error:
                    meter.clear()
                    self.on_error(error)

        with ExitStack() as stack, meter, closing(reads):
            records = stack.enter_context(closing(BoundedExecutor(1)))
            writers = stack.enter_context(closing(BoundedExecutor(self._threads)))
            for target, result in self._segment(images(), smooth=self.smooth):
                if isinstance(result, PidnetError):
                    self.on_error(PidnetError(f"{target.source}: {result}"))
                    continue
                self._record_start(target)
                self._submit_files(writers, records, target, None, result)
                self._counts["image"] += 1

    def _run_video(self, target: Target) -> None:
        source = target.source
        reader = VideoReader(source, self._threads, self.segmenter.bits)
        with ExitStack() as stack:
            video = VideoWriter(target.overlay, reader.rate, self._threads, target.comment)
            stack.push(lambda failure, *_: self._close(video, target, complete=not failure))
            records = stack.enter_context(closing(BoundedExecutor(1)))
            encoder = stack.enter_context(closing(BoundedExecutor(1)))
            writers = stack.enter_context(closing(BoundedExecutor(self._threads)))
            frames = stack.enter_context(closing(BackgroundReader(reader.frames(), source.live)))
            name = source.relative.name[:32]
            meter = stack.enter_context(bar(name, self.progress, total=reader.count, unit="frame"))
            dropped_before = self._dropped

            def encode(frame: VideoFrame, result: Result) -> None:
                video.add(frame, self._video_overlay(result))

            images = ((frame, frame.image) for frame in frames)
            results = self._segment(images, smooth=self.smooth, read_ahead=not source.live)
            for index, (frame, result) in enumerate(results):
                if isinstance(result, PidnetError):
                    raise SourceError(f"{source}: {result}") from result
                if index == 0:
                    self._record_start(target)
                self._submit_files(writers, records, target, frame, result)
                if self.overlay:
                    encoder.submit(encode, frame, result)
                self._counts["frame"] += 1
                self._dropped = dropped_before + frames.dropped
                if source.live:
                    meter.set_postfix_str(f"{frames.dropped} dropped", refresh=False)
                meter.update()

    def _segment(
        self, inputs: Iterable[tuple[Item, Frame]], **options: Any
    ) -> Iterator[tuple[Item, Result | PidnetError]]:
        """Yield each item with its result, or with the reason why its image was refused."""
        pending: deque[Item] = deque()

        def pixels() -> Iterator[Frame]:
            for item, image in inputs:
                pending.append(item)
                yield image

        images: Any = pixels()
        while True:
            try:
                for result in self.segmenter.stream(images, roi=self.roi, **options):
                    yield pending.popleft(), result
                return
            except (CheckError, SourceError):
                raise
            except PidnetError as error:  # such as a size outside a plan's range
                while pending:
                    yield pending.popleft(), error

    def _submit_files(
        self,
        writers: BoundedExecutor,
        records: BoundedExecutor,
        target: Target,
        frame: VideoFrame | None,
        result: Result,
    ) -> None:
        """Start writing a frame's mask, an image's overlay, and then their line of JSON."""
        number = None if frame is None else frame.number

        def write() -> bytes:
            if self.masks:
                target.write_mask(result, number)
                self.outputs.write_legend()  # at once, so that a killed run leaves it too
            if self.overlay and frame is None:
                target.write_overlay(result, self.legend)
            mask = target.mask_file(number) if self.masks else None
            return self.records.line(target.source, frame, result, mask) if self.records else b""

        written = writers.submit(write)
        if self.records:
            records.submit(lambda: self.on_record(written.result()))

    def _close(self, video: VideoWriter, target: Target, complete: bool) -> None:
        video.close(complete=complete)
        if video.keeps_earlier:
            self.written = [path for path in self.written if path != target.overlay]
            _log.warning("The earlier %s is kept, as this run did not finish.", target.overlay)

    def _video_overlay(self, result: Result) -> Frame:
        if self.legend or result.frame.format != "i420" or any(result.frame.origin):
            return Frame.of(result.overlay(legend=self.legend))
        from pidnet_deploy.imaging.blend import blend_i420  # LLVM is slow to import

        return blend_i420(result.frame, result.mask, np.array(result.card.palette, np.uint8), 0.5)

    def _record_start(self, target: Target) -> None:
        """Start the clock at the first mask, and list an input's files for the summary."""
        self._started = self._started or time.perf_counter()
        for path, wanted in ((target.mask, self.masks), (target.overlay, self.overlay)):
            if wanted and len(self.written) < 8:
                self.written.append(path)
