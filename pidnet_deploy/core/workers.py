"""Thread pools that stay usable after a fork, and after Ctrl-C at any moment.

`concurrent.futures` is not used, nor `threading.Thread`: their locks are taken in Python code, so a
KeyboardInterrupt can leave one held. The locks and queues here are implemented in C.
"""

import _thread
import math
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")
FIRST_PID = os.getpid()  # of the process that imported the package; any other is a forked child


def usable_cores() -> int:
    """Count the cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores or 1, math.ceil(quota / period))
    return cores or 1


def at_fork(**hooks: Callable[[], object]) -> None:
    """Call `os.register_at_fork`, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


class Task(Generic[T]):
    """A call that runs once, on whichever thread claims it first."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function, self._pid = function, os.getpid()
        self._claimed = _thread.allocate_lock()
        self._outcome: SimpleQueue[T | BaseException] = SimpleQueue()

    def run(self) -> None:
        """Make the call, unless it has been claimed or cancelled."""
        if self._claimed.acquire(blocking=False):
            try:
                outcome: T | BaseException = self._function()
            except BaseException as error:
                outcome = error
            self._outcome.put(outcome)

    def cancel(self) -> None:
        """Prevent the call, unless it has started. Do not wait for it afterwards."""
        self._claimed.acquire(blocking=False)

    def wait(self) -> T:
        """Return the call's value, or raise its error. A second wait would never return."""
        if isinstance(outcome := self._outcome.get(), BaseException):
            raise outcome
        return outcome

    def run_or_wait(self) -> T:
        """Like `wait`, but make the call on this thread if no other has started it."""
        if self._pid != os.getpid():  # the thread that claimed it may be in the parent process
            return self._function()
        self.run()
        return self.wait()


class ThreadPool:
    """Threads that start on first use in each process, and end with the pool or the program."""

    def __init__(self, count: int) -> None:
        self._count, self._pid = count, 0  # of the process that has started the threads
        self._queue: SimpleQueue[Task[Any] | None] = SimpleQueue()
        self._open = weakref.finalize(self, lambda: None)  # `alive` until `close`, or until exit

    def submit(self, function: Callable[..., T], *arguments: Any) -> Task[T]:
        """Queue a call. A pool that is closed, or has no threads, makes it at once."""
        task = Task(partial(function, *arguments))
        if not (self._count and self._open.alive):
            task.run()
            return task
        if self._pid != os.getpid():
            queue: SimpleQueue[Task[Any] | None] = SimpleQueue()
            # Each thread holds its lock until it ends. One may itself free the pool, hence RLock.
            running = [_thread.RLock() for _ in range(self._count)]
            weakref.finalize(self, _stop_threads, queue, running, os.getpid())
            for lock in running:
                _thread.start_new_thread(_serve, (queue, lock))
            self._queue, self._pid = queue, os.getpid()
        self._queue.put(task)
        return task

    def close(self) -> None:
        """Let the threads end after the queued calls.

        This does not wait: in a signal handler, they may need a lock that the caller holds.
        """
        self._open()
        if self._pid == os.getpid():
            self._queue.put(None)


def _serve(queue: SimpleQueue[Task[Any] | None], running: _thread.RLock) -> None:
    with running:
        while task := queue.get():
            task.run()
            del task  # an idle thread must not keep the pool's owner alive
    queue.put(None)  # for the next thread


def _stop_threads(
    queue: SimpleQueue[Task[Any] | None], running: list[_thread.RLock], pid: int
) -> None:
    if pid == os.getpid():
        queue.put(None)
        for lock in running:
            with lock:  # joins the thread
                pass


class Workers:
    """Runs the parts of one job in parallel, on the calling thread and a pool.

    Numba's own `parallel=True` is not used: its default pool aborts when two threads call at once.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPool(count - 1)

    def run(self, part: Callable[[int, int], object], max_threads: int | None = None) -> None:
        """Call `part(index, parts)` once for each index, on up to `max_threads` threads.

        After an exception, such as Ctrl-C, other parts may still be running. So `part` must hold
        references to all the memory that it uses, and the caller must not use that memory again.
        """
        parts = max(1, min(self.count, self.count if max_threads is None else max_threads))
        others = [self._pool.submit(part, index, parts) for index in range(1, parts)]
        part(0, parts)
        for task in others:
            task.run_or_wait()

    def close(self) -> None:
        """End the threads."""
        self._pool.close()
