"""The contract that every backend keeps."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pidnet_deploy.artifacts.card import Card, Precision, Size
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.limits import check_size
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.images import Mask, Pixels, to_pixels
from pidnet_deploy.imaging.reference import Logits

Phase = Literal["preprocess", "transfers", "network", "mask"]
PHASES: tuple[Phase, ...] = ("preprocess", "transfers", "network", "mask")


class PhaseTimer:
    """Splits the time of one call among its phases."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._last = time.perf_counter()

    def mark(self, phase: Phase) -> None:
        """Charge the time since the last mark to `phase`."""
        now = time.perf_counter()
        self.seconds[phase] += now - self._last
        self._last = now


@dataclass(frozen=True)
class Request:
    """What the user asked of a backend. None leaves the choice open."""

    gpu: int | None  # None is the CPU
    precision: Precision | None
    threads: int
    size: Size | None
    progress: bool


class Engine(ABC):
    """Images in, masks out. Any number of threads may call one engine."""

    backend: str
    precision: Precision  # of the arithmetic really done
    pads_batches = True  # whether a fixed batch size must be filled
    depth = 2  # calls that `Segmenter.stream` keeps under way

    def __init__(self, card: Card, request: Request) -> None:
        self.card = card
        self.gpu = request.gpu
        self.size = card.size or request.size
        self.workers = Workers(request.threads)

    @property
    def device(self) -> str:
        """Name the device, as PyTorch would."""
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    @property
    def most_images(self) -> int | None:
        """Return the largest batch of one call, where there is one."""
        return self.card.batch

    def accept(self, image: Any) -> Pixels:
        """Validate what the user passed, and bring it to the form that `segment` takes."""
        if hasattr(image, "__cuda_array_interface__"):
            raise PidnetError(
                f"the image is on a GPU, and the {self.backend} backend reads host memory"
            )
        return to_pixels(image)

    def input_shape(self, images: Sequence[Pixels]) -> tuple[int, int, int]:
        """Return the batch size, height and width at which the network runs on `images`."""
        height, width = self.size or images[0].shape[:2]
        batch = (self.pads_batches and self.card.batch) or len(images)
        check_size(height, width, "the network's input", batch)
        return batch, height, width

    def buffer(self, size: Size) -> Pixels:
        """Return a new image array, in the memory that this engine reads fastest."""
        return np.empty((*size, 3), np.uint8)

    def hold(self, image: Pixels, batched: bool) -> Pixels:
        """Protect an image whose owner may overwrite it, on the way to `begin`.

        Unless it is `batched` with later images, `begin` follows at once.
        """
        return image.copy()

    @abstractmethod
    def segment(
        self, images: Sequence[Pixels], bgr: bool, timer: PhaseTimer | None = None
    ) -> list[Mask]:
        """Run one batch. Unless the engine has a size, the images all have the same."""

    @abstractmethod
    def scores(self, image: Pixels, bgr: bool) -> Logits:
        """Return one image's (classes, height, width) logits, in host memory."""

    @abstractmethod
    def begin(self, images: Sequence[Pixels], bgr: bool) -> Callable[[], list[Mask]]:
        """Start `segment`, and return a function that waits for it. Call that exactly once."""

    def begin_next(self, images: Sequence[Pixels], bgr: bool) -> Callable[[], list[Mask]]:
        """Do as `begin` in a stream, where the rate matters more than one frame's delay."""
        return self.begin(images, bgr)

    def close(self) -> None:
        """Release threads and memory."""
        self.workers.close()
