"""What a prediction returns."""

from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.frames import Frame
from pidnet_deploy.imaging.images import Mask, Pixels
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.reference import Logits

if TYPE_CHECKING:
    from pidnet_deploy.imaging.polygons import Polygon

_ROW_STEP = 16


def sample_rows(frame: Frame) -> Pixels:
    """Copy a few rows of an image, to detect later whether its array has been overwritten.

    Copying all of a large frame would take as long as a fast engine does.
    """
    return frame.planes[0][(min(frame.size[0], _ROW_STEP) - 1) // 2 :: _ROW_STEP].copy()


@dataclass(frozen=True, eq=False)
class Result:
    """One image's mask. Later calls never change it. All else is computed when it is asked for."""

    mask: Mask  # class ids, at the image's own height and width
    scores: Any = field(repr=False)  # the logits of the whole input, perhaps on a GPU
    placement: Placement = field(repr=False)
    frame: Frame = field(repr=False)  # `predict` keeps the caller's array here, not a copy
    card: Card = field(repr=False)
    threads: int = field(default=1, repr=False)  # the most that `confidence` uses
    sampled_rows: Pixels | None = field(default=None, repr=False)  # of that array, as it was

    @property
    def classes(self) -> tuple[str, ...]:
        """Return the name of each id."""
        return self.card.classes

    @property
    def logits(self) -> Logits:
        """Return the (classes, height, width) scores of the image, without those of its padding."""
        height, width = self.card.logits_size(self.placement.content)
        return np.asarray(self.scores)[:, :height, :width]

    @cached_property
    def confidence(self) -> NDArray[np.float32]:
        """Return the winning class's probability, at the mask's size."""
        from pidnet_deploy.imaging.confidence import confidence

        scores = np.asarray(self.scores)
        return confidence(scores, self.placement, self.card.align_corners, self.threads)

    def areas(self) -> dict[str, int]:
        """Return each class's number of pixels."""
        counts = Image.fromarray(np.asarray(self.mask)).histogram()
        return dict(zip(self.classes, counts, strict=False))

    def polygons(self) -> dict[str, list["Polygon"]]:
        """Return each class's regions. Each is a list of its outline and then its holes.

        Those are (corners, 2) arrays of x and y. The top left pixel spans (0, 0) to (1, 1).
        """
        from pidnet_deploy.imaging.polygons import trace_polygons

        found = trace_polygons(np.asarray(self.mask), len(self.classes))
        return dict(zip(self.classes, found, strict=True))

    @property
    def image(self) -> Pixels:
        """Return the pixels that were segmented: BGR if they came so, and otherwise RGB."""
        if not self.frame.layout.is_yuv:
            return self.frame.planes[0]
        self._check_on_host()
        from pidnet_deploy.imaging.resize import network_input

        with closing(Workers(1)) as workers:
            return network_input(self.frame, Placement.fit(self.frame.size, None), workers)

    def colours(self) -> Pixels:
        """Return the mask in the palette's colours, in the channel order of `image`."""
        return self._palette().take(self.mask, 0)

    def overlay(self, alpha: float = 0.5, *, legend: bool = False) -> Pixels:
        """Return `image` with the colours laid over it. `legend` names them in its corner."""
        if not (isinstance(alpha, float | int | np.number) and 0 <= alpha <= 1):
            raise PidnetError(f"alpha must be from 0 to 1, not {alpha!r}")
        rows, palette = self.sampled_rows, self._palette()
        if rows is not None and not np.array_equal(rows, sample_rows(self.frame)):
            raise PidnetError(
                "the array that was passed to predict() has changed, so the overlay would show"
                " another frame; call overlay() before changing it, or pass predict() a copy"
            )
        from pidnet_deploy.imaging.blend import blend

        picture = blend(self.image, self.mask, palette, float(alpha))
        if legend:
            from pidnet_deploy.imaging.legend import MAX_ROWS, draw_legend

            ids = [*range(len(self.classes))]
            if len(ids) > MAX_ROWS:  # so only the largest of those that are present
                areas = [*self.areas().values()]
                ids = sorted(sorted(np.flatnonzero(areas), key=areas.__getitem__)[-MAX_ROWS:])
            draw_legend(picture, [(self.classes[n], tuple(palette[n].tolist())) for n in ids])
        return picture

    def _palette(self) -> NDArray[np.uint8]:
        self._check_on_host()
        palette = np.array(self.card.palette, np.uint8)
        return palette[:, ::-1] if self.frame.format == "bgr" else palette

    def _check_on_host(self) -> None:
        if self.frame.on_gpu:
            raise PidnetError("this result is on the GPU; colour it there with card.palette")
