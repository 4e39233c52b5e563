"""The description of arithmetic on single pixels, from which CPU and GPU kernels are written."""

from collections.abc import Iterator
from typing import NamedTuple


class Access(NamedTuple):
    """What a kernel knows of an operand when it is compiled."""

    slot: int
    channels: int = 0  # in each pixel of the whole tensor
    item: int = 4  # bytes in one channel, on the CPU: 4 for FP32, or 1

    @property
    def pitch(self) -> int:
        """Return the bytes from one pixel to the next."""
        return self.channels * self.item


class Term(NamedTuple):
    """An expression, for some channels of one pixel.

    Operators: add, sub, mul, relu, sigmoid, and sum (over `span` channels).
    Leaves: conv (the sums of the conv that this follows), scalar, channels (a constant for each),
    load, up (bilinear, to the output's size), and pool (`span` wide, with half of that as its
    padding and its stride; 0 is the whole map).
    """

    op: str
    args: tuple["Term", ...] = ()
    source: Access = Access(0)
    span: int = 0

    @property
    def uniform(self) -> bool:
        """Say whether every channel has the same value."""
        inherited = bool(self.args) and all(argument.uniform for argument in self.args)
        return inherited or self.op in ("scalar", "sum")

    def leaves(self) -> Iterator["Term"]:
        """Yield the terms that read something."""
        if not self.args:
            yield self
        for argument in self.args:
            yield from argument.leaves()


class Output(NamedTuple):
    """A range of channels, and what goes into it."""

    target: Access
    term: Term
