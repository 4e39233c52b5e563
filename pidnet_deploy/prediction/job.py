"""One run of `pidnet-predict`: decoding, the network and encoding, side by side."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.core.progress import bar
from pidnet_deploy.core.workers import usable_cores
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.prediction.outputs import Outputs, Target
from pidnet_deploy.prediction.overlap import BoundedExecutor, Feed, ahead
from pidnet_deploy.prediction.sources import Source
from pidnet_deploy.prediction.video import Frame, Unreadable, VideoReader, VideoWriter
from pidnet_deploy.runtime.result import Result
from pidnet_deploy.runtime.segmenter import Segmenter

_MOST_THREADS = 8  # for reading, and again for writing


class Job:
    """An input that is at fault goes to `fail`, and the others are finished."""

    def __init__(
        self,
        segmenter: Segmenter,
        outputs: Outputs,
        fail: Callable[[PidnetError], None],
        *,
        masks: bool = True,
        overlay: bool = False,
        progress: bool = False,
    ) -> None:
        self._segmenter, self._outputs, self._fail = segmenter, outputs, fail
        self._masks, self._overlay, self._progress = masks, overlay, progress
        self._threads = min(max(usable_cores() // 2, 1), _MOST_THREADS)
        self.images = self.frames = self.dropped = 0
        self.written: list[Path] = []  # the first few files
        self.seconds = 0.0  # from the first mask to the last file
        self._first: float | None = None

    def run(self, sources: Sequence[Source]) -> None:
        """Write every input's files. The counts hold even if this is interrupted."""
        targets = self._outputs.targets(sources)
        try:
            self._images([target for target in targets if target.source.kind == "image"])
            for target in targets:
                if target.source.kind != "image":
                    try:
                        self._video(target)
                    except Unreadable as error:
                        self._fail(error)
        finally:
            self.seconds = time.perf_counter() - self._first if self._first else 0

    def _images(self, targets: list[Target]) -> None:
        under_way: deque[Target] = deque()
        reads = ahead(Target.read_image, targets, self._threads)
        meter = bar(
            "Segmenting", self._progress and bool(targets), total=len(targets), unit="image"
        )

        def readable() -> Iterator[Pixels]:
            for target, read in reads:
                meter.update()
                try:
                    image = read.result()
                except PidnetError as error:
                    meter.clear()
                    self._fail(error)
                    continue
                under_way.append(target)
                yield image

        def results() -> Iterator[Result]:
            images = readable()
            while True:
                try:
                    yield from self._segmenter.stream(images)
                    return
                except CheckError:
                    raise
                except PidnetError as error:  # such as a size outside a plan's range
                    while under_way:
                        self._fail(PidnetError(f"{under_way.popleft().source}: {error}"))

        with meter, closing(reads), closing(BoundedExecutor(self._threads)) as writers:
            for result in results():
                self._begin(target := under_way.popleft())
                if self._masks:
                    writers.add(self._write_mask, target, result)
                if self._overlay:
                    writers.add(target.write_overlay, result)
                self.images += 1

    def _video(self, target: Target) -> None:
        source = target.source
        reader = VideoReader(source, self._threads)
        with ExitStack() as stack:
            video = stack.enter_context(
                closing(VideoWriter(target.overlay, reader.rate, self._threads, target.comment))
            )
            encoder, writers = (
                stack.enter_context(closing(BoundedExecutor(n))) for n in (1, self._threads)
            )
            feed = stack.enter_context(closing(Feed(reader.frames(), source.live)))
            name = source.relative.name[:32]
            meter = stack.enter_context(bar(name, self._progress, total=reader.count, unit="frame"))
            before = self.dropped

            def encode(frame: Frame, result: Result) -> None:
                video.add(frame, result.overlay())

            for done, (frame, result) in enumerate(self._segmented(feed, source)):
                if not done:
                    self._begin(target)
                if self._masks:
                    writers.add(self._write_mask, target, result, frame.number)
                if self._overlay:
                    encoder.add(encode, frame, result)
                self.frames, self.dropped = self.frames + 1, before + feed.dropped
                if source.live:
                    meter.set_postfix_str(f"{feed.dropped} dropped", refresh=False)
                meter.update()

    def _segmented(self, feed: Feed[Frame], source: Source) -> Iterator[tuple[Frame, Result]]:
        under_way: deque[Frame] = deque()

        def pixels() -> Iterator[Pixels]:
            for frame in feed:
                under_way.append(frame)
                yield frame.pixels

        segmenter = self._segmenter  # `stream` reads ahead, which a live source would see as delay
        try:
            for result in (
                map(segmenter.predict, pixels()) if source.live else segmenter.stream(pixels())
            ):
                yield under_way.popleft(), result
        except (CheckError, Unreadable):
            raise
        except PidnetError as error:
            raise Unreadable(f"{source}: {error}") from error

    def _write_mask(self, target: Target, result: Result, frame: int | None = None) -> None:
        target.write_mask(result, frame)
        self._outputs.write_legend()  # at once, so that a killed run leaves it too

    def _begin(self, target: Target) -> None:
        """Note an input whose first mask is ready."""
        self._first = self._first or time.perf_counter()
        if len(self.written) < 8:
            self.written += [target.mask] * self._masks + [target.overlay] * self._overlay
