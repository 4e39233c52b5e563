"""What the graph's values become: tensors in memory, and expressions that are not yet."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Shape
from pidnet_deploy.core.errors import UnsupportedError

WHOLE_IMAGE = 2**30  # the stride of a map with one pixel


def expect(condition: object, what: str) -> None:
    """Refuse a graph that `pidnet-export` would not have written."""
    if not condition:
        raise UnsupportedError(f"this backend cannot run {what}")


class Bytes(NamedTuple):
    """A quantisation: a value is `scale * (byte - zero)`."""

    scale: float
    zero: int


@dataclass(eq=False)
class Tensor:
    """A map whose size is the image's, divided by `stride` and rounded up."""

    channels: int
    stride: int
    bytes: Bytes | None = None  # None is floating point

    def shape(self, images: Shape) -> tuple[int, int, int, int]:
        """Return its NHWC shape, for a batch of images."""
        return images[0], -(-images[1] // self.stride), -(-images[2] // self.stride), self.channels

    @property
    def item(self) -> int:
        """Return the bytes in one channel."""
        return 1 if self.bytes else 4

    @property
    def fill(self) -> int:
        """Return the byte that its border holds."""
        return self.bytes.zero if self.bytes else 0


class View(NamedTuple):
    """Some of a tensor's channels."""

    tensor: Tensor
    start: int
    width: int


class Steps(NamedTuple):
    """Conv weights as integers, with a scale for each output channel."""

    integers: NDArray[np.int8]
    scale: NDArray[np.float32]


@dataclass(frozen=True)
class Constant:
    """An initializer, and the integers behind it if it was quantised with no zero point."""

    values: NDArray[Any]
    steps: Steps | None = None

    def rows(self, chosen: slice) -> Constant:
        """Return some of the output channels."""
        steps = self.steps and Steps(self.steps.integers[chosen], self.steps.scale[chosen])
        return Constant(self.values[chosen], steps)


@dataclass(eq=False)
class Conv:
    """A conv whose output has no place yet."""

    source: Expression  # stored, or else the image or the conv that reads the image
    weights: Constant
    bias: NDArray[np.float32]
    stride: int


@dataclass(eq=False)
class Expression:
    """A range of channels. Its `op` is one of `Term`'s, or "image" or "quantise"."""

    op: str
    width: int
    stride: int | None  # None takes the size of whatever it is combined with
    args: tuple[Expression, ...] = ()
    view: View | None = None  # what "load", "up" and "pool" read
    values: NDArray[np.float32] | None = None  # a constant, or the mean taken off the image
    conv: Conv | None = None
    bytes: Bytes | None = None
    span: int = 0

    def pending_conv(self) -> Conv | None:
        """Return the conv that must run to compute this. There is never more than one."""
        return self.conv or next(filter(None, (a.pending_conv() for a in self.args)), None)

    def become(self, view: View) -> None:
        """Note that this is stored, so that every later use reads it back."""
        self.op, self.args, self.conv, self.view = "load", (), None, view
        self.bytes = view.tensor.bytes


def load(view: View) -> Expression:
    """Return the expression that reads a view."""
    return Expression("load", view.width, view.tensor.stride, view=view, bytes=view.tensor.bytes)
