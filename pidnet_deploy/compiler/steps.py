"""What a graph is lowered to: buffers, and the steps that fill them. One step is one kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Shape
from pidnet_deploy.compiler.ir import Type
from pidnet_deploy.compiler.terms import Access, Output, Term


@dataclass(frozen=True, eq=False)
class Buffer:
    """A map in memory, which is NHWC."""

    name: str
    type: Type

    def shape(self, images: Shape) -> tuple[int, int, int, int]:
        """Return its NHWC shape, for a batch of images."""
        _, channels, height, width = self.type.resolve(images)
        return images[0], height, width, channels

    @property
    def itemsize(self) -> int:
        """Return the bytes in one channel, on the CPU."""
        return 1 if self.type.quant else 4

    @property
    def zero_point(self) -> int:
        """Return the byte that, repeated, stands for zero."""
        return self.type.quant.zero_point if self.type.quant else 0


class View(NamedTuple):
    """A range of a buffer's channels."""

    buffer: Buffer
    start: int
    channels: int

    @property
    def whole(self) -> bool:
        """Say whether it has all of them."""
        return self.channels == self.buffer.type.channels


class ConvSpec(NamedTuple):
    """The conv whose sums a step's arithmetic starts from."""

    source: Access
    weights_slot: int  # they are OIHW
    in_channels: int
    size: int
    stride: int
    dilation: int = 1
    depthwise: bool = False  # each output channel reads its own input channel alone


@dataclass(frozen=True, eq=False)
class Step:
    """Fills one or more equally wide ranges of a buffer."""

    operands: tuple[View | NDArray[Any], ...]  # by slot; the outputs come first
    outputs: tuple[Output, ...]
    conv: ConvSpec | None = None

    def view(self, slot: int) -> View:
        """Return an operand that is a map."""
        view = self.operands[slot]
        assert isinstance(view, View)
        return view

    def array(self, slot: int) -> NDArray[Any]:
        """Return an operand that is a constant."""
        array = self.operands[slot]
        assert not isinstance(array, View)
        return array

    def with_operands(self, changes: Mapping[int, View | NDArray[Any]]) -> "Step":
        """Return the step with some of its operands replaced."""
        return replace(
            self, operands=tuple(changes.get(*pair) for pair in enumerate(self.operands))
        )

    @property
    def output(self) -> Buffer:
        """Return the buffer that is written, perhaps only in part."""
        return self.view(0).buffer

    @property
    def inputs(self) -> list[Buffer]:
        """Return the buffers that are read, each once."""
        views = self.operands[len(self.outputs) :]
        return [*dict.fromkeys(view.buffer for view in views if isinstance(view, View))]

    @property
    def terms(self) -> list[Term]:
        """Return every term of its arithmetic."""
        return [term for output in self.outputs for term in output.term.walk()]

    @property
    def overwritable(self) -> set[Buffer]:
        """Return the inputs that are read only at the pixel and channel being written."""
        sums = [term for term in self.terms if term.op == "channel_sum"]
        safe = {term.source.slot for term in self.terms if term.op == "load"}
        safe -= {term.source.slot for total in sums for term in total.walk()}
        views = {n: view for n, view in enumerate(self.operands) if isinstance(view, View)}
        unsafe = {view.buffer for n, view in views.items() if not (n in safe and view.whole)}
        return {*self.inputs} - unsafe if self.view(0).whole else set()


class Program(NamedTuple):
    """A whole network. The last step writes the logits, as floats, and then any padding."""

    image: Buffer
    mean: NDArray[np.float32]  # which a conv subtracts from the image, unless that is quantised
    steps: list[Step]
    classes: int
