"""The first two convs, from the image's own bytes.

Their half-size map is the largest tensor in the network. It is never built: each thread keeps the
three rows of it that the second conv is reading.
"""

from dataclasses import dataclass

from llvmlite import ir

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.compiler.cpu.code import BYTE, FLOAT, INT32, Code, Number, Value
from pidnet_deploy.compiler.cpu.direct import Direct
from pidnet_deploy.compiler.cpu.frame import Frame, Kernel, Tasks, ceil_div
from pidnet_deploy.compiler.terms import Access

_SLACK = 64  # pixels after a row, for its border and for tiles that overhang


@dataclass(frozen=True)
class Stem(Kernel):
    """Two 3x3 convs of stride 2. The first reads floats with the mean taken off, or bytes."""

    image: Access
    mean: int  # the slot of the three means, repeated for three vectors
    first: Direct
    second: Direct
    fills: tuple[int, int]  # the byte that stands for zero in each conv's input

    def write(self, frame: Frame) -> None:
        code, image, output = frame.code, frame.operands[self.image.slot], frame.operands[0]
        height, width = (image.height + 1) // 2, (image.width + 1) // 2
        pitches = self.first.source.pitch, self.second.source.pitch
        lengths = [(output.width * n + _SLACK) * p for n, p in zip((4, 2), pitches, strict=True)]
        lines = frame.scratch + self._spill
        rows = lines + (lengths[0] * 3 + 63) // 64 * 64

        def line(y: Value) -> Value:
            return lines + (y + 3) % 3 * lengths[0]

        def row(y: Value) -> Value:
            return rows + (y + 3) % 3 * lengths[1]

        for y in code.loop(frame.start, frame.stop.at_most(output.height)):
            top = (y * 2 - 1).unless(y > frame.start, y * 2)  # the last pass left the row above
            for middle in code.loop(top, y * 2 + 2):
                inside = (middle > -1) & (middle < height)
                with code.when(inside):
                    first = (middle * 2 - 1).unless(
                        middle > (frame.start * 2 - 1).at_least(0), middle * 2
                    )
                    for source in code.loop(first, middle * 2 + 2):
                        self._read(frame, source, line(source))
                    self.first.write_row(
                        frame,
                        lambda tap, middle=middle: line(middle * 2 - 1 + tap),
                        row(middle) + pitches[1],
                        middle,
                        width,
                    )
                self._pad(code, row(middle), 1, width, inside)
            self.second.write_row(
                frame,
                lambda tap, y=y: row(y * 2 - 1 + tap),
                frame.at(self.second.output.target, y, 0),
                y,
                output.width,
            )

    def _read(self, frame: Frame, y: Value, line: Value) -> None:
        """Copy a row of the image, as the first conv takes it."""
        code, image, source = frame.code, frame.operands[self.image.slot], self.first.source
        inside, count = (y > -1) & (y < image.height), image.width * 3
        with code.when(inside):
            pixels, out = frame.at(self.image, y, 0), line + source.pitch
            if source.item == 1:
                plain = code.constant(ir.IntType(1))
                code.call("llvm.memcpy.p0.p0.i64", ir.VoidType(), out, pixels, count, plain)
            else:
                mean, step = frame.operands[self.mean].address, 3 * code.lanes

                def centre(index: Value, phase: Number, byte: object, float_: object) -> None:
                    values = (pixels + index).load(byte).cast("zext", INT32).cast("sitofp", FLOAT)
                    (out + index * 4).store(values - (mean + phase * 4).load(float_))

                for index in code.loop(0, count - count % step, step):
                    for phase in range(0, step, code.lanes):
                        centre(index + phase, phase, code.vector(BYTE), code.floats)
                for index in code.loop(count - count % step, count):
                    centre(index, index % 3, BYTE, FLOAT)
        self._pad(code, line, 0, image.width, inside)

    def _pad(self, code: Code, row: Value, conv: int, width: Value, inside: Value) -> None:
        """Write the border of a conv's input row, or all of it where it lies outside the map."""
        pitch = (self.first, self.second)[conv].source.pitch
        fill, plain = code.constant(BYTE, self.fills[conv]), code.constant(ir.IntType(1))
        before = ((width + 1) * pitch).unless(inside, pitch)
        for start, length in ((row, before), (row + (width + 1) * pitch, code.integer(pitch))):
            code.call("llvm.memset.p0.i64", ir.VoidType(), start, fill, length, plain)

    @property
    def _spill(self) -> int:
        return 4 * max(self.first.outputs, self.second.outputs)

    def tasks(self, size: Size, threads: int) -> Tasks:
        rows = ceil_div(size[0], threads * (4 if size[0] >= 64 * threads else 1))
        lengths = (4 * size[1] + _SLACK) * self.first.source.pitch
        lengths += (2 * size[1] + _SLACK) * self.second.source.pitch
        return Tasks(ceil_div(size[0], rows), rows, 1, self._spill + 64 + 3 * lengths)
