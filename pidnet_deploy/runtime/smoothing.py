"""Steadier masks for video: each frame's logits are pulled a little towards the last frame's.

A plain moving average makes objects trail, and costs several points of mIoU. With a bound on the
pull, only pixels that the network is unsure of can keep their earlier class.
"""

from numbers import Real

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.reference import Logits

DEFAULT_STRENGTH, MAX_STRENGTH = 0.3, 10


class Smoother:
    """A logit moves half-way to its last value, but by no more than `strength`."""

    def __init__(self, strength: float | bool) -> None:
        if not (isinstance(strength, Real) and 0 <= strength <= MAX_STRENGTH):
            raise PidnetError(
                f"the strength of smoothing is from 0 to {MAX_STRENGTH}, not {strength!r}"
            )
        self._strength: float = DEFAULT_STRENGTH if strength is True else float(strength)
        self._latest: tuple[Placement, Logits] | None = None

    def add(self, logits: Logits, placement: Placement) -> Logits:
        """Return the next frame's smoothed logits. A frame of another size starts afresh."""
        if self._latest and self._latest[0] == placement:
            pull = self._latest[1] - logits
            pull *= 0.5
            logits = logits + pull.clip(-self._strength, self._strength, out=pull)
        self._latest = placement, logits
        return logits
