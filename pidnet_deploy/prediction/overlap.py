"""Threads that keep reading ahead of the network, and writing behind it, in bounded memory."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Generic, TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")
_FRAMES_AHEAD = 4


def ahead(
    read: Callable[[Item], Value], items: Iterable[Item], threads: int
) -> Generator[tuple[Item, Future[Value]], None, None]:
    """Yield each item with the reading of it, in order."""
    started: deque[tuple[Item, Future[Value]]] = deque()
    with ThreadPoolExecutor(threads, "pidnet-read") as pool:
        for item in items:
            started.append((item, pool.submit(read, item)))
            if len(started) > threads + 1:
                yield started.popleft()
        yield from started


class Feed(Generic[Item]):
    """Runs a generator on a thread. A live one never waits: only its newest item is kept."""

    def __init__(self, items: Generator[Item, None, None], live: bool) -> None:
        self.dropped = 0
        self._live, self._ended, self._closed = live, False, False
        self._waiting: deque[Item] = deque()
        self._failure: Exception | None = None
        self._change = threading.Condition()
        self._thread = threading.Thread(target=self._fill, args=(items,), daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[Item]:
        while True:
            with self._change:
                self._change.wait_for(lambda: self._waiting or self._ended)
                if not self._waiting:
                    break
                item = self._waiting.popleft()
                self._change.notify()
            yield item
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Stop reading. A source that has stalled is not waited for."""
        with self._change:
            self._closed = True
            self._change.notify()
        self._thread.join(1)

    def _fill(self, items: Generator[Item, None, None]) -> None:
        try:
            with closing(items):
                for item in items:
                    with self._change:
                        self._change.wait_for(
                            lambda: len(self._waiting) < _FRAMES_AHEAD or self._closed
                        )
                        if self._closed:
                            return
                        if self._live:
                            self.dropped += len(self._waiting)
                            self._waiting.clear()
                        self._waiting.append(item)
                        self._change.notify()
        except Exception as error:
            self._failure = error
        finally:
            with self._change:
                self._ended = True
                self._change.notify()


class BoundedExecutor:
    """Runs jobs on threads, and makes the caller wait once too many are under way.

    A job's error is raised by a later call. With one thread, jobs run in order.
    """

    def __init__(self, threads: int) -> None:
        self._pool, self._most = ThreadPoolExecutor(threads, "pidnet-write"), 2 * threads
        self._jobs: deque[Future[None]] = deque()

    def add(self, job: Callable[..., None], *arguments: object) -> None:
        """Start a job."""
        self._jobs.append(self._pool.submit(job, *arguments))
        if len(self._jobs) > self._most:
            self._jobs.popleft().result()

    def close(self) -> None:
        """Finish every job."""
        self._pool.shutdown()
        while self._jobs:
            self._jobs.popleft().result()
