"""Kernels that read the image's own bytes.

Most networks open with two 3x3 convs of stride 2, and the half-size map between them is their
largest. `Stem` never builds it: each thread keeps the three rows that the second conv is reading.
Any other conv reads a copy of the image.
"""

import copy
from dataclasses import dataclass

from llvmlite import ir

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.codegen.llvm import (
    BYTE,
    FLOAT,
    INT32,
    FunctionBuilder,
    Number,
    Value,
    select,
)
from pidnet_deploy.compiler.cpu.direct import Direct
from pidnet_deploy.compiler.cpu.kernel import Kernel, KernelArgs, TaskSplit, ceil_div
from pidnet_deploy.compiler.terms import Access

_SLACK = 64  # pixels after a row, for its border and for tiles that overhang


@dataclass(frozen=True)
class CopyImage(Kernel):
    """The image as a conv takes it: bytes, or floats with the mean subtracted."""

    image: int  # its slot
    mean: int  # the slot of the three means, repeated to fill three vectors
    itemsize: int

    def emit(self, args: KernelArgs) -> None:
        for y in args.code.loop(args.start, args.stop.at_most(args.operands[0].height)):
            self.emit_row(args, y, args.address(Access(0), y, 0))

    def emit_row(self, args: KernelArgs, y: Value, out: Value) -> None:
        """Generate the copy of one row."""
        code, count = args.code, args.operands[self.image].width * 3
        pixels = args.address(Access(self.image), y, 0)
        if self.itemsize == 1:
            volatile = code.constant(ir.IntType(1))
            code.call("llvm.memcpy.p0.p0.i64", ir.VoidType(), out, pixels, count, volatile)
            return
        mean, step = args.operands[self.mean].address, 3 * code.lanes

        def centre(index: Value, phase: Number, byte: object, float_: object) -> None:
            values = (pixels + index).load(byte).cast("zext", INT32).cast("sitofp", FLOAT)
            (out + index * 4).store(values - (mean + phase * 4).load(float_))

        for index in code.loop(0, count - count % step, step):
            for phase in range(0, step, code.lanes):
                centre(index + phase, phase, code.vector(BYTE), code.floats)
        for index in code.loop(count - count % step, count):
            centre(index, index % 3, BYTE, FLOAT)


@dataclass(frozen=True)
class Stem(Kernel):
    """Two 3x3 convs of stride 2, with ring buffers of three rows in place of their inputs."""

    image: CopyImage
    first: Direct
    second: Direct
    first_slot: int  # the operands of `second` come before those of `image` and `first`
    zero_points: tuple[int, int]  # of each conv's input

    def emit(self, args: KernelArgs) -> None:
        first_args = copy.copy(args)
        first_args.operands = args.operands[self.first_slot :]
        code, image, output = args.code, first_args.operands[self.image.image], args.operands[0]
        height, width = (image.height + 1) // 2, (image.width + 1) // 2  # between the convs
        pitches = self.first.source.pitch, self.second.source.pitch
        lengths = [(output.width * n + _SLACK) * p for n, p in zip((4, 2), pitches, strict=True)]
        image_rows = args.scratch + self._overhang_bytes
        middle_rows = image_rows + (lengths[0] * 3 + 63) // 64 * 64

        def image_row(y: Value) -> Value:
            return image_rows + (y + 3) % 3 * lengths[0]

        def middle_row(y: Value) -> Value:
            return middle_rows + (y + 3) % 3 * lengths[1]

        def new_rows(y: Value, first_y: Value) -> tuple[Value, Value]:
            """Return the input rows that row `y` reads, less the one that the row before left."""
            return select(y > first_y, y * 2, y * 2 - 1), y * 2 + 2

        for y in code.loop(args.start, args.stop.at_most(output.height)):
            for middle in code.loop(*new_rows(y, args.start)):
                inside = (middle > -1) & (middle < height)
                with code.if_(inside):
                    for source in code.loop(*new_rows(middle, (args.start * 2 - 1).at_least(0))):
                        in_image = (source > -1) & (source < image.height)
                        with code.if_(in_image):
                            self.image.emit_row(first_args, source, image_row(source) + pitches[0])
                        self._pad(code, image_row(source), 0, image.width, in_image)
                    self.first.emit_row(
                        first_args,
                        lambda tap, middle=middle: image_row(middle * 2 - 1 + tap),
                        middle_row(middle) + pitches[1],
                        middle,
                        width,
                    )
                self._pad(code, middle_row(middle), 1, width, inside)
            self.second.emit_row(
                args,
                lambda tap, y=y: middle_row(y * 2 - 1 + tap),
                args.address(self.second.output.target, y, 0),
                y,
                output.width,
            )

    def _pad(
        self, code: FunctionBuilder, row: Value, conv: int, width: Value, inside: Value
    ) -> None:
        """Fill the border of a conv's input row, or all of it where it lies outside the map."""
        pitch = (self.first, self.second)[conv].source.pitch
        fill, volatile = code.constant(BYTE, self.zero_points[conv]), code.constant(ir.IntType(1))
        before = select(inside, pitch, (width + 1) * pitch)
        for start, length in ((row, before), (row + (width + 1) * pitch, code.integer(pitch))):
            code.call("llvm.memset.p0.i64", ir.VoidType(), start, fill, length, volatile)

    @property
    def _overhang_bytes(self) -> int:
        """Return the scratch memory that takes the pixels past a row's end."""
        return 4 * max(self.first.outputs, self.second.outputs)

    def split(self, size: Size, threads: int) -> TaskSplit:
        rows = ceil_div(size[0], threads * (4 if size[0] >= 64 * threads else 1))
        lengths = (4 * size[1] + _SLACK) * self.first.source.pitch
        lengths += (2 * size[1] + _SLACK) * self.second.source.pitch
        return TaskSplit(ceil_div(size[0], rows), rows, 1, self._overhang_bytes + 64 + 3 * lengths)
