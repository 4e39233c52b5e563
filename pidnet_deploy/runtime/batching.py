"""Grouping frames into batches, and keeping several batches in flight."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.limits import MAX_PIXELS
from pidnet_deploy.imaging.frames import Frame
from pidnet_deploy.runtime.pipeline import Output, Pending, Pipeline, Request


def group(frames: Iterable[Frame], size: Size | None, max_batch: int) -> Iterator[list[Frame]]:
    """Group neighbouring frames that the network can take in one call, at `size` or their own."""
    batch: list[Frame] = []
    try:
        for frame in frames:
            if batch and not size and frame.size != batch[0].size:
                yield batch
                batch = []
            batch.append(frame)
            height, width = size or frame.size
            if len(batch) >= min(max_batch, MAX_PIXELS // (height * width)):
                yield batch
                batch = []
    except Exception:
        if batch:
            yield batch
        raise
    if batch:
        yield batch


def overlap(
    pipeline: Callable[[], Pipeline[Any]], requests: Iterator[Request], streaming: bool
) -> Generator[tuple[Frame, Output], None, None]:
    """Yield each frame with its output, in order. An error comes after all earlier outputs."""
    in_flight: deque[tuple[Request, Pending]] = deque()

    def collect_oldest() -> Iterator[tuple[Frame, Output]]:
        request, pending = in_flight.popleft()
        return zip(request.frames, pending.result(), strict=True)

    max_in_flight, failure = pipeline().max_in_flight, None
    try:
        while True:
            try:
                if (request := next(requests, None)) is None:
                    break
                in_flight.append((request, pipeline().submit(request, streaming)))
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
