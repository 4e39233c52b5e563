"""Threads that overlap decoding and encoding with the network, in bounded memory."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from queue import Empty, Queue
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")
_FRAMES_AHEAD = 4


def prefetch(
    read: Callable[[Item], Value], items: Iterable[Item], threads: int
) -> Generator[tuple[Item, Future[Value]], None, None]:
    """Call `read` on threads, a few items ahead. Yield each item with its future, in order."""
    started: deque[tuple[Item, Future[Value]]] = deque()
    with ThreadPoolExecutor(threads, "pidnet-read") as pool:
        for item in items:
            started.append((item, pool.submit(read, item)))
            if len(started) > threads + 1:
                yield started.popleft()
        yield from started


class BackgroundReader(Generic[Item]):
    """Runs a generator on a thread, through a short queue. If `live`, only the newest is kept."""

    def __init__(self, items: Generator[Item, None, None], live: bool) -> None:
        self.dropped, self._live, self._closed = 0, live, False
        # The last entry is None, or the generator's error.
        self._queue: Queue[Item | Exception | None] = Queue(_FRAMES_AHEAD)
        self._thread = threading.Thread(target=self._fill, args=(items,), daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[Item]:
        while (item := self._queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item

    def close(self) -> None:
        """Stop reading. A source that has stalled is not waited for."""
        self._closed = True
        self._clear()  # the thread may be waiting for room
        self._thread.join(1)

    def _fill(self, items: Generator[Item, None, None]) -> None:
        failure = None
        try:
            with closing(items):
                for item in items:
                    if self._closed:
                        return
                    if self._live:
                        self.dropped += self._clear()
                    self._queue.put(item)
        except Exception as error:
            failure = error
        finally:
            self._queue.put(failure)

    def _clear(self) -> int:
        """Empty the queue, and return the number of items that it held."""
        count = 0
        with suppress(Empty):
            while self._queue.get_nowait() is not None:
                count += 1
        return count


class BoundedExecutor:
    """Runs jobs on threads, and makes the caller wait once too many are pending.

    A job's error is raised by a later call. With one thread, jobs run in order.
    """

    def __init__(self, threads: int) -> None:
        self._pool, self._limit = ThreadPoolExecutor(threads, "pidnet-write"), 2 * threads
        self._jobs: deque[Future[Any]] = deque()

    def submit(self, job: Callable[..., Value], *arguments: object) -> Future[Value]:
        """Start a job."""
        self._jobs.append(future := self._pool.submit(job, *arguments))
        if len(self._jobs) > self._limit:
            self._jobs.popleft().result()
        return future

    def close(self) -> None:
        """Finish every job."""
        self._pool.shutdown()
        while self._jobs:
            self._jobs.popleft().result()
