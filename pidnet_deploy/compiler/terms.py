"""A kernel's arithmetic on one pixel, from which both the CPU's and the GPU's code is generated."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Generic, Literal, NamedTuple, TypeVar

ROUNDER = 1.5 * 2**23  # adding it rounds a float to the nearest integer, left in its low bits
Sampling = Literal["resize", "pool", "max_pool", "row_mean", "depth_to_space"]
Leaf = Literal["conv", "scalar", "per_channel", "load"] | Sampling
MEANS = "pool", "row_mean"  # which loop over a map
Operator = Literal["add", "sub", "mul", "relu", "sigmoid", "clamp", "round", "channel_sum"]


class Access(NamedTuple):
    """What a kernel knows of one operand when it is compiled."""

    slot: int  # its index among the kernel's operands
    channels: int = 0  # in each pixel of the whole buffer
    itemsize: int = 4  # bytes in one channel, on the CPU: 4 for FP32, or 1

    @property
    def pitch(self) -> int:
        """Return the bytes from one pixel to the next."""
        return self.channels * self.itemsize


class Term(NamedTuple):
    """An expression for some channels of one pixel. `Emitter` describes each `op`."""

    op: Leaf | Operator
    args: tuple["Term", ...] = ()
    source: Access = Access(0)  # what a leaf reads
    size: int = 0  # a pool's window, or the channels of any other result
    stride: int = 0  # a pool's, or the block of a depth_to_space
    mode: str = ""  # a resize's `ops.Interpolation`

    @property
    def uniform(self) -> bool:
        """Say whether every channel has the same value."""
        inherited = bool(self.args) and all(argument.uniform for argument in self.args)
        return inherited or self.op in ("scalar", "channel_sum")

    def walk(self) -> Iterator["Term"]:
        """Yield this term and all those inside it."""
        yield self
        for argument in self.args:
            yield from argument.walk()


class Output(NamedTuple):
    """A range of channels, and what is stored there."""

    target: Access
    term: Term


V = TypeVar("V")  # a backend's value
C = TypeVar("C", bound=Hashable)  # its way to say which channels


class Emitter(ABC, Generic[V, C]):
    """Generates code for terms, and for a repeated one only once. It has a method for each `op`."""

    def __init__(self) -> None:
        self._emitted: dict[tuple[Term, C | None], V] = {}

    def emit(self, term: Term, channels: C) -> V:
        """Return a term's value in FP32, for some channels."""
        key = term, None if term.uniform else channels
        if key not in self._emitted:
            method = getattr(self, term.op)
            if term.args and term.op != "channel_sum":
                self._emitted[key] = method(*(self.emit(arg, channels) for arg in term.args))
            else:
                self._emitted[key] = method(term, channels)
        return self._emitted[key]

    @abstractmethod
    def conv(self, term: Term, channels: C) -> V:
        """Return the sums of the kernel's conv, without its bias."""

    @abstractmethod
    def scalar(self, term: Term, channels: C) -> V:
        """Read a constant that all channels share."""

    @abstractmethod
    def per_channel(self, term: Term, channels: C) -> V:
        """Read a constant for each channel."""

    @abstractmethod
    def load(self, term: Term, channels: C) -> V:
        """Read the same pixel of a map that has the output's size."""

    @abstractmethod
    def resize(self, term: Term, channels: C) -> V:
        """Read a map as `ops.Resize` would bring it to the output's size."""

    @abstractmethod
    def pool(self, term: Term, channels: C) -> V:
        """Read a map through an `ops.Pool` that takes the mean."""

    @abstractmethod
    def max_pool(self, term: Term, channels: C) -> V:
        """Read a map through one that takes the maximum. Keep NaN, as `relu` does."""

    @abstractmethod
    def row_mean(self, term: Term, channels: C) -> V:
        """Read a map through an `ops.RowMean`."""

    @abstractmethod
    def depth_to_space(self, term: Term, channels: C) -> V:
        """Read a map through an `ops.DepthToSpace`."""

    @abstractmethod
    def channel_sum(self, term: Term, channels: C) -> V:
        """Add up the first `term.size` channels of its argument."""

    @abstractmethod
    def add(self, a: V, b: V) -> V: ...

    @abstractmethod
    def sub(self, a: V, b: V) -> V: ...

    @abstractmethod
    def mul(self, a: V, b: V) -> V: ...

    @abstractmethod
    def sigmoid(self, x: V) -> V: ...

    @abstractmethod
    def round(self, x: V) -> V:
        """Round to the nearest integer, and a tie to the even one."""

    @abstractmethod
    def relu(self, x: V) -> V:
        """Keep NaN, which the mask kernel then reports."""

    @abstractmethod
    def clamp(self, x: V, low: V, high: V) -> V:
        """Keep NaN, as `relu` does."""
