"""What a foreign file expects of its input, which the file itself does not say."""

from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import MEAN, STD, Card
from pidnet_deploy.core.errors import PidnetError

Triple = tuple[float, float, float]
Stated = tuple[Sequence[float] | None, Sequence[float] | None, bool]  # the mean, the std and bgr


class Normalisation(NamedTuple):
    """The mean and std of pixels from 0 to 1, in RGB order even if the network reads BGR."""

    mean: Triple
    std: Triple
    bgr: bool

    @classmethod
    def checked(
        cls, mean: Sequence[float] | None, std: Sequence[float] | None, bgr: bool, file: object
    ) -> "Normalisation":
        """Validate the user's arguments. There is no default, as a wrong one gives wrong masks."""
        if mean is None or std is None:
            usual = "--mean {} {} {} --std {} {} {}".format(*MEAN, *STD)
            raise PidnetError(
                f"{file} does not say how its input is normalised, so pass what it was trained"
                f" with: for ImageNet's statistics {usual}, or for plain pixels from 0 to 1"
                " --mean 0 0 0 --std 1 1 1"
            )
        found = cls(_triple(mean, "mean"), _triple(std, "std"), bool(bgr))
        if min(found.std) < 1e-6:
            raise PidnetError("--std must be above 0")
        return found

    @classmethod
    def of(cls, card: Card) -> "Normalisation":
        """Return what a file was imported with."""
        return cls(card.mean, card.std, bool(card.config.get("bgr")))

    @property
    def channels(self) -> list[int]:
        """List the channel of an RGB image that each of the network's channels reads."""
        return [2, 1, 0] if self.bgr else [0, 1, 2]

    def apply(self, images: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Turn RGB NHWC images into the network's input."""
        values = ((images / 255 - self.mean) / self.std)[..., self.channels]
        return np.ascontiguousarray(values.transpose(0, 3, 1, 2), np.float32)


def refuse_for_checkpoints(stated: Stated) -> None:
    """Refuse these arguments where no weights need them."""
    mean, std, bgr = stated
    if mean is not None or std is not None or bgr:
        raise PidnetError(
            "--mean, --std and --bgr describe an ONNX file from other tools; a checkpoint has its"
            " own, so leave them out"
        )


def _triple(values: Sequence[float], name: str) -> Triple:
    numbers = [*values] if isinstance(values, list | tuple | np.ndarray) else []
    if len(numbers) != 3 or not all(isinstance(value, Real) for value in numbers):
        raise PidnetError(f"--{name} takes three numbers, for red, green and blue")
    if not all(0 <= value <= 1 for value in numbers):
        raise PidnetError(
            f"--{name} describes pixels from 0 to 1, and must be in that range; divide figures for"
            " 0 to 255 by 255"
        )
    red, green, blue = map(float, numbers)
    return red, green, blue
