"""Thread pools that stay usable after a fork, and after Ctrl-C at any moment.

`concurrent.futures` is not used, nor `threading.Thread`: their locks are taken in Python code, so a
KeyboardInterrupt can leave one held. The locks and queues here are implemented in C.
"""

import _thread
import atexit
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


_Queue = SimpleQueue[Task[Any] | None]  # None tells the threads to end
_serving: dict[Any, _Queue] = {}  # each running thread's queue, by the lock that it holds
_exiting = False


class ThreadPool:
    """Threads that start on first use in each process, and end with the pool or the program."""

    def __init__(self, count: int) -> None:
        self._count, self._pid = count, 0  # of the process that has started the threads
        self._queue: _Queue = SimpleQueue()

    def submit(self, function: Callable[..., T], *arguments: Any) -> Task[T]:
        """Queue a call. A pool that is closed, or has no threads, makes it at once."""
        task = Task(partial(function, *arguments))
        if not self._count or _exiting:
            task.run()
            return task
        if self._pid != os.getpid():
            queue: _Queue = SimpleQueue()
            weakref.finalize(self, queue.put, None)
            for _ in range(self._count):
                _thread.start_new_thread(_serve, (queue,))
            self._queue, self._pid = queue, os.getpid()
        self._queue.put(task)
        return task

    def close(self) -> None:
        """Let the threads end after the queued calls.

        This does not wait: in a signal handler, they may need a lock that the caller holds.
        """
        self._count = 0
        self._queue.put(None)


def _serve(queue: _Queue) -> None:
    running = _thread.allocate_lock()
    with running:
        _serving[running] = queue
        while not _exiting and (task := queue.get()):
            task.run()
            del task  # an idle thread must not keep the pool's owner alive
        _serving.pop(running, None)
    queue.put(None)  # for the next thread


def _join_threads() -> None:
    """Wait at exit, as a thread that is inside a library when Python ends can abort the process."""
    global _exiting
    _exiting = True
    for running, queue in _serving.copy().items():
        queue.put(None)
        with running:
            pass


atexit.register(_join_threads)
at_fork(after_in_child=_serving.clear)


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
