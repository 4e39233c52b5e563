"""CUDA graphs of torch's work, captured without disturbing the application's other threads.

`torch.cuda.graph` and Triton's `do_bench_cudagraph` will not do. Both wait for the whole device,
which breaks any other thread's capture, and they stay on their stream when a capture fails.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise

import torch

from pidnet_deploy.core.errors import summary
from pidnet_deploy.runtime.gpu.driver import CaptureError, abandon_capture, begin_capture

_LAUNCHES, _REPLAYS = 10, 5


def capture(
    enqueue: Callable[[], object], branches: Sequence[torch.cuda.Stream] = ()
) -> torch.cuda.CUDAGraph:
    """Record what `enqueue` puts on torch's current stream, and on the `branches`."""
    main, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
    torch.cuda.empty_cache()  # a graph has a pool of its own, and cannot use the cached blocks
    try:
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            for branch in branches:  # all join at once, so that all can be joined after an error
                branch.wait_stream(main)
            enqueue()
        finally:
            for branch in branches:
                main.wait_stream(branch)
        graph.capture_end()
    except BaseException as error:
        _end_failed_capture(graph, main)
        if isinstance(error, Exception) and not isinstance(error, torch.OutOfMemoryError):
            raise CaptureError(summary(error)) from error
        raise
    return graph


def _end_failed_capture(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    """Give torch a capture that can end.

    Until one does, its allocator and its random generator behave as if they were still in it.
    """
    abandon_capture(stream.cuda_stream)
    begin_capture(stream.cuda_stream)
    try:
        with suppress(RuntimeError):
            torch.zeros(1, device=stream.device)  # torch warns of an empty graph
            graph.capture_end()
    finally:
        abandon_capture(stream.cuda_stream)


def time_in_graph(launch: Callable[[], object]) -> float:
    """Return a kernel's milliseconds, without the cost of launching it from Python."""
    graph = capture(lambda: [launch() for _ in range(_LAUNCHES)])
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    graph.replay()  # the first also uploads the graph
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return float(min(start.elapsed_time(end) for start, end in pairwise(marks))) / _LAUNCHES
