"""The path around a network that takes and returns host memory."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.imaging.images import Mask, Pixels
from pidnet_deploy.imaging.mask import decode_mask
from pidnet_deploy.imaging.reference import Logits
from pidnet_deploy.imaging.resize import resize_into
from pidnet_deploy.runtime.base import Engine, PhaseTimer, Request


class HostEngine(Engine):
    """Resizes and decodes on the CPU. A backend supplies `logits`."""

    def __init__(self, card: Card, request: Request) -> None:
        super().__init__(card, request)
        self._background = ThreadPoolExecutor(1, "pidnet-stream")

    @abstractmethod
    def logits(self, batch: NDArray[np.uint8], timer: PhaseTimer) -> Logits:
        """Return new NCHW logits, with any strides, for contiguous NHWC RGB images."""

    def segment(
        self, images: Sequence[Pixels], bgr: bool, timer: PhaseTimer | None = None
    ) -> list[Mask]:
        timer = timer or PhaseTimer()
        batch = self._batch(images, bgr)
        timer.mark("preprocess")
        logits = self.logits(batch, timer)
        timer.mark("network")
        pairs = zip(images, logits, strict=False)
        masks = [
            decode_mask(scores, image.shape[:2], self.card.align_corners, self.workers)
            for image, scores in pairs
        ]
        timer.mark("mask")
        return masks

    def scores(self, image: Pixels, bgr: bool) -> Logits:
        return self.logits(self._batch([image], bgr), PhaseTimer())[0]

    def begin(self, images: Sequence[Pixels], bgr: bool) -> Callable[[], list[Mask]]:
        return self._background.submit(self.segment, images, bgr).result

    def close(self) -> None:
        self._background.shutdown()
        super().close()

    def _batch(self, images: Sequence[Pixels], bgr: bool) -> NDArray[np.uint8]:
        shape = (*self.input_shape(images), 3)
        if not bgr and shape == (1, *images[0].shape):
            return images[0][None]
        batch = np.empty(shape, np.uint8)
        batch[len(images) :] = 0
        for image, slot in zip(images, batch, strict=False):
            resize_into(image, slot, bgr, self.workers)
        return batch
