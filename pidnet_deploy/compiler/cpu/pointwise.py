"""Arithmetic on single pixels: a kernel of its own, and the epilogue of every conv's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from pidnet_deploy.compiler.cpu.kernel import Kernel, KernelArgs
from pidnet_deploy.compiler.cpu.llvm import BYTE, FLOAT, INT, INT32, Value, Variable
from pidnet_deploy.compiler.terms import ROUNDER, Access, Emitter, Output, Term

_UNROLLED = 8


class PixelEmitter(Emitter[Value, Value]):
    """Generates terms at one pixel of the output, a vector at a time from a given channel on."""

    def __init__(self, args: KernelArgs, y: Value, x: Value) -> None:
        super().__init__()
        self._args, self._code, self._y, self._x = args, args.code, y, x
        self.conv_sums: Value  # a conv's kernel sets these before each `emit`

    def conv(self, term: Term, channels: Value) -> Value:
        return self.conv_sums

    def scalar(self, term: Term, channels: Value) -> Value:
        return self._args.operands[term.source.slot].address.load(FLOAT).splat()

    def per_channel(self, term: Term, channels: Value) -> Value:
        return (self._args.operands[term.source.slot].address + channels * 4).load(
            self._code.floats
        )

    def load(self, term: Term, channels: Value) -> Value:
        return self._load(term.source, self._y, self._x, channels)

    def resize(self, term: Term, channels: Value) -> Value:
        source, output = self._args.operands[term.source.slot], self._args.operands[0]
        top, bottom, down = _taps(self._y, source.height, output.height)
        left, right, across = _taps(self._x, source.width, output.width)
        a, b, c, d = (
            self._load(term.source, y, x, channels) for y in (top, bottom) for x in (left, right)
        )
        above, below = a + across * (b - a), c + across * (d - c)
        return above + down * (below - above)

    def pool(self, term: Term, channels: Value) -> Value:
        code, source, window = self._code, self._args.operands[term.source.slot], term.size

        def bounds(position: Value, length: Value) -> tuple[Value | int, Value]:
            if not window:
                return 0, length
            first = position * term.stride - window // 2
            return first.at_least(0), (first + window).at_most(length)

        total = Variable(code.constant(code.floats))
        for y in code.loop(*bounds(self._y, source.height)):
            for x in code.loop(*bounds(self._x, source.width)):
                total.set(total.get() + self._load(term.source, y, x, channels))
        area = code.integer(window**2) if window else source.height * source.width
        return total.get() / area.cast("sitofp", FLOAT).splat()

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

    def relu(self, x: Value) -> Value:
        return x.at_least(0)

    def clamp(self, x: Value, low: Value, high: Value) -> Value:
        return x.at_least(low).at_most(high)

    def sigmoid(self, x: Value) -> Value:
        return 1 / (_exp(x * -1) + 1)

    def _load(self, source: Access, y: Value, x: Value, channels: Value) -> Value:
        address = self._args.address(source, y, x) + channels * source.itemsize
        if source.itemsize == 4:
            return address.load(self._code.floats)
        return address.load(self._code.vector(BYTE)).cast("zext", INT32).cast("sitofp", FLOAT)


def _taps(position: Value, source: Value, target: Value) -> tuple[Value, Value, Value]:
    """Mirror `reference.taps`, for corners that are not aligned."""
    scale = source.cast("sitofp", FLOAT) / target.cast("sitofp", FLOAT)
    exact = ((position.cast("sitofp", FLOAT) + 0.5) * scale - 0.5).at_least(0)
    first = exact.cast("fptosi", INT).at_most(source - 1)  # a tile may overhang the output
    return first, (first + 1).at_most(source - 1), (exact - first.cast("sitofp", FLOAT)).splat()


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
    if itemsize == 1:
        rounded = (value + ROUNDER).at_least(ROUNDER).at_most(ROUNDER + 255)
        value = rounded.cast("bitcast", INT32).cast("trunc", BYTE)
    address.store(value)


@dataclass(frozen=True)
class Pointwise(Kernel):
    """Fills equally wide outputs together, so that they share their work."""

    outputs: Sequence[Output]
    channels: int

    def emit(self, args: KernelArgs) -> None:
        code, output = args.code, args.operands[0]
        vectors = self.channels // code.lanes
        unrolled = max(count for count in range(1, _UNROLLED + 1) if vectors % count == 0)
        if any(inner.op == "pool" for _, term in self.outputs for inner in term.walk()):
            unrolled = 1
        for y in code.loop(args.start, args.stop.at_most(output.height)):
            for x in code.loop(0, output.width):
                for first in code.loop(0, self.channels, unrolled * code.lanes):
                    pixel = PixelEmitter(args, y, x)
                    for channel in (first + code.lanes * n for n in range(unrolled)):
                        values = [pixel.emit(term, channel) for _, term in self.outputs]
                        for (target, _), value in zip(self.outputs, values, strict=True):
                            address = args.address(target, y, x) + channel * target.itemsize
                            store(address, target.itemsize, value)
