"""Mapping a function over many files, on every core."""

import multiprocessing
import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any, TypeVar

from pidnet_deploy.core.errors import PidnetError

Item = TypeVar("Item")
Value = TypeVar("Value")
_MANY = 2000  # items; from here on, Python's own lock costs threads more than starting processes
_CHUNKS = 4, 64  # the items in one task, for a thread and for a process
_PR_SET_PDEATHSIG = 1
_job: Any = None  # in a worker process: the function and the items, inherited and never pickled


def parallel_map(
    function: Callable[[Item], Value], items: Sequence[Item], workers: int
) -> Iterator[Value]:
    """Yield the results in order. Only a few tasks are queued, so an error ends the work soon."""
    forks = len(items) >= _MANY and workers > 1 and sys.platform == "linux"
    forks = forks and not multiprocessing.current_process().daemon
    pool: ThreadPoolExecutor | ProcessPoolExecutor = ThreadPoolExecutor(workers)
    run: Callable[[slice], list[Value]] = partial(_run, (function, items))
    if forks:
        context = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(workers, context, _start_worker, ((function, items),))
        run = _run_in_worker
    queued, step = deque[Future[list[Value]]](), _CHUNKS[forks]
    try:
        for start in range(0, len(items), step):
            with warnings.catch_warnings():  # the workers take no lock of another thread's
                warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
                queued.append(pool.submit(run, slice(start, start + step)))
            if len(queued) > 2 * workers:
                yield from queued.popleft().result()
        while queued:
            yield from queued.popleft().result()
    except BrokenProcessPool as error:
        raise PidnetError("a process that read the data was killed; is memory short?") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _run(job: Any, part: slice) -> list[Any]:
    function, items = job
    return [*map(function, items[part])]


def _start_worker(job: Any) -> None:
    import ctypes

    global _job
    _job = job
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the work
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _run_in_worker(part: slice) -> list[Any]:
    return _run(_job, part)
