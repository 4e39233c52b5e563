"""Arithmetic on single pixels: a kernel of its own, and the epilogue of every conv's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from llvmlite import ir

from pidnet_deploy.codegen.llvm import BYTE, FLOAT, INT32, Value, Variable, select
from pidnet_deploy.compiler.cpu.kernel import Kernel, KernelArgs
from pidnet_deploy.compiler.cpu.resize import RowCache, resized_terms, taps
from pidnet_deploy.compiler.terms import MEANS, ROUNDER, Emitter, Output, Term

_UNROLLED = 8
_Range = tuple[Value | int, Value]
Constants = dict[tuple[Term, Value | None], Value]  # loaded ones, by their first channel


class PixelEmitter(Emitter[Value, Value]):
    """Generates terms at one pixel of the output, a vector at a time from a given channel on."""

    def __init__(
        self,
        args: KernelArgs,
        y: Value,
        x: Value,
        rows: RowCache | None = None,
        constants: Constants | None = None,
    ) -> None:
        """The pixels of one tile share `constants`, so that those stay in registers."""
        super().__init__()
        self._constants = {} if constants is None else constants
        self._rows, self._columns = rows, dict[Term, tuple[Value, Value]]()
        self._args, self._code, self._y, self._x = args, args.code, y, x
        self.conv_sums: Value  # a conv's kernel sets these before each `emit`

    def conv(self, term: Term, channels: Value) -> Value:
        return self.conv_sums

    def scalar(self, term: Term, channels: Value) -> Value:
        if (key := (term, None)) not in self._constants:
            self._constants[key] = self._args.operands[term.source.slot].address.load(FLOAT).splat()
        return self._constants[key]

    def per_channel(self, term: Term, channels: Value) -> Value:
        if (key := (term, channels)) not in self._constants:
            address = self._args.operands[term.source.slot].address + channels * 4
            self._constants[key] = address.load(self._code.floats)
        return self._constants[key]

    def load(self, term: Term, channels: Value) -> Value:
        return self._args.load(term.source, self._y, self._x, channels)

    def resize(self, term: Term, channels: Value) -> Value:
        if self._rows:
            if term not in self._columns:
                self._columns[term] = self._rows.column(term, self._x)
            pixel, across = self._columns[term]
            a, b = ((pixel + (channels + n) * 4).load(self._code.floats) for n in (0, term.size))
            return a + across * (b - a)
        source, output = self._args.operands[term.source.slot], self._args.operands[0]
        top, bottom, down = taps(self._y, source.height, output.height, term.mode)
        left, right, across = taps(self._x, source.width, output.width, term.mode)
        a, b, c, d = (
            self._args.load(term.source, y, x, channels)
            for y in (top, bottom)
            for x in (left, right)
        )
        above, below = a + across.splat() * (b - a), c + across.splat() * (d - c)
        return above + down.splat() * (below - above)

    def pool(self, term: Term, channels: Value) -> Value:
        source, window = self._args.operands[term.source.slot], term.size
        if not window:
            whole = (0, source.height), (0, source.width)
            return self._mean(term, channels, *whole, source.height * source.width)

        def bounds(position: Value, length: Value) -> _Range:
            first = position * term.stride - (window - 1) // 2
            return first.at_least(0), (first + window).at_most(length)

        rows, columns = bounds(self._y, source.height), bounds(self._x, source.width)
        return self._mean(term, channels, rows, columns, self._code.integer(window**2))

    def row_mean(self, term: Term, channels: Value) -> Value:
        width = self._args.operands[term.source.slot].width
        return self._mean(term, channels, (self._y, self._y + 1), (0, width), width)

    def _mean(
        self, term: Term, channels: Value, rows: _Range, columns: _Range, area: Value
    ) -> Value:
        total = Variable(self._code.constant(self._code.floats))
        for y in self._code.loop(*rows):
            for x in self._code.loop(*columns):
                total.set(total.get() + self._args.load(term.source, y, x, channels))
        return total.get() / area.cast("sitofp", FLOAT).splat()

    def depth_to_space(self, term: Term, channels: Value) -> Value:
        y, x, block = self._y, self._x, term.stride
        first = (y % block * block + x % block) * term.size
        return self._args.load(term.source, y // block, x // block, first + channels)

    def max_pool(self, term: Term, channels: Value) -> Value:
        source, offsets = self._args.operands[term.source.slot], range(term.size)
        # Repeating the edge in place of the padding changes no maximum.
        rows, columns = (
            [
                (at * term.stride + (n - (term.size - 1) // 2)).at_least(0).at_most(end - 1)
                for n in offsets
            ]
            for at, end in ((self._y, source.height), (self._x, source.width))
        )
        values = [self._args.load(term.source, y, x, channels) for y in rows for x in columns]
        largest = reduce(Value.at_least, values)
        if term.source.itemsize == 1:
            return largest
        return largest + reduce(self.add, values) * 0  # which is NaN unless all are finite

    def channel_sum(self, term: Term, channels: Value) -> Value:
        code = self._code
        starts = map(code.integer, range(0, term.size, code.lanes))
        total = reduce(self.add, (self.emit(term.args[0], start) for start in starts))
        name, zero = f"llvm.vector.reduce.fadd.v{code.lanes}f32", code.constant(FLOAT, -0.0)
        return code.call(name, FLOAT, zero, total, fastmath=["reassoc"]).splat()

    def add(self, a: Value, b: Value) -> Value:
        return a + b

    def sub(self, a: Value, b: Value) -> Value:
        return a - b

    def mul(self, a: Value, b: Value) -> Value:
        return a * b

    def round(self, x: Value) -> Value:
        return self._code.call(f"llvm.roundeven.v{self._code.lanes}f32", self._code.floats, x)

    def relu(self, x: Value) -> Value:
        return x.at_least(0)

    def clamp(self, x: Value, low: Value, high: Value) -> Value:
        return x.at_least(low).at_most(high)

    def sigmoid(self, x: Value) -> Value:
        return 1 / (_exp(x * -1) + 1)


def _exp(x: Value) -> Value:
    """Return 2^n e^r, where r is small enough for seven terms to reach FP32's precision."""
    x = x.at_least(-80).at_most(80)
    rounded = x * math.log2(math.e) + ROUNDER
    rest = x - (rounded - ROUNDER) * math.log(2)
    series = rest * (1 / 720) + 1 / 120
    for power in range(4, -1, -1):
        series = series * rest + 1 / math.factorial(power)
    return series * ((rounded.cast("bitcast", INT32) + 127) * 2**23).cast("bitcast", FLOAT)


def store(address: Value, itemsize: int, value: Value) -> None:
    """Write lanes as FP32, or as bytes that are rounded to even and clamped."""
    code = address.code
    if itemsize == 1 and code.lanes == 16:  # AVX-512 saturates as it converts and narrows
        every_lane, to_nearest = code.constant(ir.IntType(16), -1), code.constant(INT32, 4)
        words = code.vector(INT32)
        arguments = value.at_least(0), code.constant(words), every_lane, to_nearest
        value = code.call("llvm.x86.avx512.mask.cvtps2udq.512", words, *arguments)
        value = code.call("llvm.umin.v16i32", words, value, code.constant(words, 255)).cast(
            "trunc", BYTE
        )
    elif itemsize == 1:
        rounded = (value + ROUNDER).at_least(ROUNDER).at_most(ROUNDER + 255)
        value = rounded.cast("bitcast", INT32).cast("trunc", BYTE)
    address.store(value)


def store_tile(
    args: KernelArgs,
    output: Output,
    target_row: Value,
    y: Value,
    left: Value,
    width: Value,
    channels: Sequence[Value],
    sums: Sequence[Callable[[int], Value]],
    rows: RowCache | None,
) -> None:
    """Finish a conv's pixels from `left` on. `sums[n](m)` is pixel n's vector at `channels[m]`."""
    target, term = output
    constants: Constants = {}
    for offset, sums_of in enumerate(sums):
        x = left + offset
        pixel = PixelEmitter(args, y, x, rows, constants)
        # Pixels past the row's end go to scratch memory, which saves a branch.
        address = select(x < width, target_row + x * target.pitch, args.scratch)
        for vector, channel in enumerate(channels):
            pixel.conv_sums = sums_of(vector)
            store(address + channel * target.itemsize, target.itemsize, pixel.emit(term, channel))


@dataclass(frozen=True)
class Pointwise(Kernel):
    """Fills equally wide outputs together, so that they share their work."""

    outputs: Sequence[Output]
    channels: int

    @property
    def cached_resizes(self) -> list[Term]:
        return resized_terms(self.outputs)

    def emit(self, args: KernelArgs) -> None:
        code, output = args.code, args.operands[0]
        vectors = self.channels // code.lanes
        unrolled = max(count for count in range(1, _UNROLLED + 1) if vectors % count == 0)
        if any(inner.op in MEANS for _, term in self.outputs for inner in term.walk()):
            unrolled = 1
        rows = RowCache(args, self.outputs, args.scratch)
        for y in code.loop(args.start, args.stop.at_most(output.height)):
            rows.fill(y)
            for x in code.loop(0, output.width):
                for first in code.loop(0, self.channels, unrolled * code.lanes):
                    pixel = PixelEmitter(args, y, x, rows)
                    for channel in (first + code.lanes * n for n in range(unrolled)):
                        values = [pixel.emit(term, channel) for _, term in self.outputs]
                        for (target, _), value in zip(self.outputs, values, strict=True):
                            address = args.address(target, y, x) + channel * target.itemsize
                            store(address, target.itemsize, value)
