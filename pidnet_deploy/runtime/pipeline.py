"""The path from images to masks around a compiled model: what its host and GPU forms share."""

import ctypes
import math
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from pidnet_deploy.artifacts.card import Shape, Size
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.limits import check_size
from pidnet_deploy.core.workers import Workers, at_fork
from pidnet_deploy.imaging.frames import Frame
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.reference import Logits
from pidnet_deploy.runtime.base import CompiledModel, PhaseTimer

CLOSED = "this Segmenter is closed"
Model = TypeVar("Model", bound=CompiledModel)
Key = TypeVar("Key", Size, Shape)
Session = TypeVar("Session")


class SessionPool(Generic[Key, Session]):
    """The idle sessions, by input shape. The least recently used ones are dropped."""

    def __init__(self, most: int, most_pixels: float = math.inf) -> None:
        self._most, self._most_pixels = most, most_pixels  # the pixels exclude the latest session
        self.idle: list[tuple[Key, Session]] = []  # the most recently used comes last
        self.lock = threading.RLock()  # also keeps two threads from capturing graphs at once
        self._closed = False

    def take(self, shape: Key, create: Callable[[Key], Session]) -> Session:
        """Remove and return an idle session, or create one."""
        with self.lock:
            if self._closed:
                raise PidnetError(CLOSED)
            idle = self.idle
            matches = [index for index, (key, _) in enumerate(idle) if key == shape]
            session = idle.pop(matches[-1])[1] if matches else None
            while len(idle) >= self._most or sum(math.prod(s) for s, _ in idle) > self._most_pixels:
                del idle[0]
            return session or create(shape)

    def put(self, shape: Key, session: Session) -> None:
        """Keep a session whose call succeeded. After an exception, it may still be running."""
        with self.lock:
            self.idle.append((shape, session))
            del self.idle[: -self._most]

    def clear(self, *, close: bool = False) -> None:
        """Drop the idle sessions. With `close`, refuse every later call."""
        with self.lock:
            self._closed |= close
            self.idle = []  # a new list, as this may be a signal handler that interrupts `take`


class Output(NamedTuple):
    """What the network gave for one frame."""

    mask: Any  # where the frame is, or None if none was asked for
    logits: Any  # (classes, height, width), which `numpy.asarray` brings to the host
    placement: Placement


class Pending(NamedTuple):
    """A batch in flight. Call one of the two functions, once."""

    result: Callable[[], list[Output]]
    cancel: Callable[[], object]


class Request(NamedTuple):
    """One batch. Its frames have one size, unless `size` is given."""

    frames: Sequence[Frame]
    size: Size | None  # of the network's input
    masks: bool = True  # or else only logits, in host memory and not checked for NaN
    scaled: bool = True  # or else frames keep their size, as tiles do

    @property
    def placements(self) -> list[Placement]:
        """Return where each frame lies in the network's input."""
        if self.scaled:
            return [Placement.fit(frame.size, self.size) for frame in self.frames]
        return [Placement(f.size, f.size, self.size or f.size) for f in self.frames]


class Pipeline(ABC, Generic[Model]):
    """Images in, masks out. Any number of threads may call one pipeline."""

    max_in_flight: int  # batches that `Segmenter.stream` has submitted and not yet collected
    workers: Workers  # for kernels on the host

    def __init__(self, model: Model) -> None:
        self.model, self.card = model, model.card
        self.fork_locks: list[Any] = []  # a fork waits for these, in order
        with _registry_lock:
            _registry.add(self)

    def input_shape(self, request: Request) -> Shape:
        """Return the batch size, height and width at which the network runs."""
        height, width = request.size or request.frames[0].size
        shape = self.model.input_shape((len(request.frames), height, width))
        check_size(height, width, "the network's input", shape[0])
        return shape

    def accept_gpu_array(self, image: Any, is_yuv: bool) -> Any:
        """Validate another library's array in device memory."""
        raise PidnetError(
            f"the image is on a GPU, and the {self.model.backend} backend reads host memory"
        )

    def buffer(self, shape: tuple[int, ...]) -> Pixels:
        """Return a new array, in the memory that this pipeline reads fastest."""
        return np.empty(shape, np.uint8)

    def snapshot(self, frame: Frame, batched: bool) -> Frame:
        """Copy a frame that its owner may overwrite. Unless `batched`, `submit` comes next."""
        return frame.with_planes(np.ndarray.copy)

    def decode(self, frame: Frame, logits: Logits, placement: Placement) -> Any:
        """Return the mask of logits that are on the host, where the frame is."""
        from pidnet_deploy.imaging.mask import decode_mask

        return decode_mask(logits, placement, self.card.align_corners, self.workers)

    @abstractmethod
    def segment(self, request: Request, timer: PhaseTimer | None) -> list[Output]:
        """Run one batch."""

    @abstractmethod
    def submit(self, request: Request, streaming: bool) -> Pending:
        """Start `segment`, and return. When `streaming`, throughput matters more than latency."""

    @abstractmethod
    def repeat_network(self, request: Request, count: int) -> float:
        """Run the network alone, back to back on one input. Return the seconds that this takes."""

    @abstractmethod
    def close(self) -> None:
        """Release threads and memory. Calls in other threads finish, or raise PidnetError."""


_registry: weakref.WeakSet[Pipeline[Any]] = weakref.WeakSet()
_registry_lock, _held = threading.Lock(), ExitStack()


def _before_fork() -> None:
    """Wait for the networks that are running, so that the child inherits no library's lock."""
    _held.enter_context(_registry_lock)
    for pipeline in _registry:
        for lock in pipeline.fork_locks:
            _held.enter_context(lock)


def _after_fork() -> None:
    _held.pop_all().close()


def _after_fork_in_child() -> None:
    """Never free an inherited model: its library would wait for threads that the child lacks."""
    _after_fork()
    for pipeline in _registry:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline.model))


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
