"""The pipeline for models in host memory: resize and mask kernels on the CPU."""

import itertools
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.core.workers import ThreadPool, Workers
from pidnet_deploy.imaging.images import Mask, Pixels
from pidnet_deploy.imaging.mask import decode_mask
from pidnet_deploy.imaging.reference import Logits
from pidnet_deploy.imaging.resize import resize_into
from pidnet_deploy.runtime.base import Batch, HostModel, HostSession, PhaseTimer
from pidnet_deploy.runtime.pipeline import Pending, Pipeline, SessionPool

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
        self.fork_locks = [lock for g in self.groups for lock in (g.lock, g.sessions.lock)]

    def segment(self, images: Sequence[Pixels], bgr: bool, timer: PhaseTimer | None) -> list[Mask]:
        return self._segment(self._all, images, bgr, timer or PhaseTimer())

    def submit(self, images: Sequence[Pixels], bgr: bool, streaming: bool) -> Pending:
        _, height, width = self.input_shape(images)
        small = height * width <= _MAX_PIXELS_SIDE_BY_SIDE
        group = next(self._halves) if streaming and small else self._all
        thread = _lasting_thread if self.model.needs_lasting_thread else group.background
        task = thread.submit(self._segment, group, images, bgr, PhaseTimer())
        return Pending(task.run_or_wait, task.cancel)

    def logits(self, image: Pixels, bgr: bool) -> Logits:
        return self._all.run(self._preprocess([image], bgr, self._all.workers), PhaseTimer())[0]

    def close(self) -> None:
        for group in self.groups:
            group.sessions.clear(close=True)
            group.background.close()
            group.workers.close()
        self.model.close()

    def _segment(
        self, group: ThreadGroup, images: Sequence[Pixels], bgr: bool, timer: PhaseTimer
    ) -> list[Mask]:
        batch = self._preprocess(images, bgr, group.workers)
        timer.mark("preprocess")
        logits = group.run(batch, timer)
        timer.mark("network")
        masks = [
            decode_mask(scores, image.shape[:2], self.card.align_corners, group.workers)
            for image, scores in zip(images, logits, strict=False)
        ]
        timer.mark("mask")
        return masks

    def _preprocess(self, images: Sequence[Pixels], bgr: bool, workers: Workers) -> Batch:
        shape = (*self.input_shape(images), 3)
        if not bgr and shape == (1, *images[0].shape):
            return images[0][None]
        batch = np.empty(shape, np.uint8)
        batch[len(images) :] = 0
        for image, slot in zip(images, batch, strict=False):
            resize_into(image, slot, bgr, workers)
        return batch
