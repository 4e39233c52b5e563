"""The pipeline for models in host memory: resize and mask kernels on the CPU."""

import itertools
import threading
import time
from contextlib import nullcontext
from functools import partial

import numpy as np

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.core.workers import ThreadPool, Workers
from pidnet_deploy.imaging.mask import decode_mask
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.reference import Logits
from pidnet_deploy.imaging.resize import network_input, preprocess_into
from pidnet_deploy.runtime.base import Batch, HostModel, HostSession, PhaseTimer
from pidnet_deploy.runtime.pipeline import Output, Pending, Pipeline, Request, SessionPool

_MAX_IDLE_SESSIONS = 4
_MAX_IDLE_PIXELS = 2**23  # of all idle sessions together, apart from the latest
_MAX_PIXELS_SIDE_BY_SIDE = 2**22  # two larger frames at once gain little, and double the memory
_lasting_thread = ThreadPool(1)  # never ends; see `HostModel.needs_lasting_thread`


class ThreadGroup:
    """Threads that work on one batch together, and the sessions that they run."""

    def __init__(self, model: HostModel, threads: int) -> None:
        self.workers = Workers(threads)
        self.background = ThreadPool(1)  # runs submitted batches, as the first worker
        self.sessions: SessionPool[Size, HostSession] = SessionPool(
            _MAX_IDLE_SESSIONS, _MAX_IDLE_PIXELS
        )
        self.lock = nullcontext() if model.concurrent else threading.Lock()
        self._new_session = partial(model.new_session, workers=self.workers)

    def run(self, batch: Batch, timer: PhaseTimer) -> Logits:
        """Run the network."""
        size = batch.shape[1], batch.shape[2]
        with self.lock:
            session = self.sessions.take(size, self._new_session)
            logits = session(batch, timer)
            self.sessions.put(size, session)
        return logits


class HostPipeline(Pipeline[HostModel]):
    """Runs a call on all the threads, or two frames of a stream on half of them each.

    Threads that share a frame wait for each other at every layer, so two frames at once waste less.
    """

    def __init__(self, model: HostModel) -> None:
        super().__init__(model)
        threads, halves = model.options.threads, []
        if model.uses_workers and threads % 2 == 0:
            halves = [ThreadGroup(model, threads // 2) for _ in range(2)]
        self.max_in_flight = 4 if halves else 2  # each group has a batch, and the next one
        self._all = ThreadGroup(model, threads)
        self.groups, self._halves = [self._all, *halves], itertools.cycle(halves or [self._all])
        self.workers = self._all.workers
        self.fork_locks = [lock for g in self.groups for lock in (g.lock, g.sessions.lock)]

    def segment(self, request: Request, timer: PhaseTimer | None) -> list[Output]:
        return self._segment(self._all, request, timer or PhaseTimer())

    def submit(self, request: Request, streaming: bool) -> Pending:
        _, height, width = self.input_shape(request)
        small = height * width <= _MAX_PIXELS_SIDE_BY_SIDE
        group = next(self._halves) if streaming and small else self._all
        thread = _lasting_thread if self.model.needs_lasting_thread else group.background
        task = thread.submit(self._segment, group, request, PhaseTimer())
        return Pending(task.run_or_wait, task.cancel)

    def repeat_network(self, request: Request, count: int) -> float:
        batch = self._preprocess(request, request.placements, self.workers)
        start = time.perf_counter()
        for _ in range(count):
            self._all.run(batch, PhaseTimer())
        return time.perf_counter() - start

    def close(self) -> None:
        for group in self.groups:
            group.sessions.clear(close=True)
            group.background.close()
            group.workers.close()
        self.model.close()

    def _segment(self, group: ThreadGroup, request: Request, timer: PhaseTimer) -> list[Output]:
        placements, aligned, workers = request.placements, self.card.align_corners, group.workers
        batch = self._preprocess(request, placements, workers)
        timer.mark("preprocess")
        logits = group.run(batch, timer)
        timer.mark("network")
        outputs = []
        for scores, placement in zip(logits, placements, strict=False):
            mask = decode_mask(scores, placement, aligned, workers) if request.masks else None
            # A result that is kept must not keep its whole batch's logits.
            outputs.append(Output(mask, scores.copy("K") if len(logits) > 1 else scores, placement))
        timer.mark("mask")
        return outputs

    def _preprocess(self, request: Request, placements: list[Placement], workers: Workers) -> Batch:
        shape, frames = self.input_shape(request), request.frames
        if shape[0] == 1:
            return network_input(frames[0], placements[0], workers)[None]
        batch = np.empty((*shape, 3), np.uint8)
        batch[len(frames) :] = 0
        for frame, placement, slot in zip(frames, placements, batch, strict=False):
            preprocess_into(frame, placement, slot, workers)
        return batch
