"""Arithmetic on single pixels: all that lies between convs, fused into one pass."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.compiler.cpu.code import BYTE, FLOAT, INT, INT32, Value, Variable
from pidnet_deploy.compiler.cpu.frame import Frame, Kernel, Tasks, ceil_div
from pidnet_deploy.compiler.terms import Access, Output, Term

_ROUNDER = 1.5 * 2**23  # adding it leaves a float's nearest integer in its low bits
_BINARY = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_UNROLLED = 8


class Pixel:
    """Evaluates terms at one position of an output, each shared part once."""

    def __init__(self, frame: Frame, y: Value, x: Value, output: int = 0) -> None:
        self._frame, self._code, self._y, self._x = frame, frame.code, y, x
        self._output = frame.operands[output]
        self._known: dict[tuple[Term, Value | int], Value] = {}

    def value(self, term: Term, channel: Value, sums: Value | None = None) -> Value:
        """Return a term's lanes, from `channel` on."""
        key = term, 0 if term.uniform else channel
        if key not in self._known:
            self._known[key] = self._evaluate(term, channel, sums)
        return self._known[key]

    def _evaluate(self, term: Term, channel: Value, sums: Value | None) -> Value:
        code, frame, source = self._code, self._frame, term.source
        if term.op == "sum":
            starts = map(code.integer, range(0, term.span, code.lanes))
            total = reduce(operator.add, (self.value(term.args[0], start) for start in starts))
            name, zero = f"llvm.vector.reduce.fadd.v{code.lanes}f32", code.constant(FLOAT, -0.0)
            return code.call(name, FLOAT, zero, total, fastmath=["reassoc"]).splat()
        args = [self.value(argument, channel, sums) for argument in term.args]
        match term.op:
            case "conv" if sums is not None:
                return sums
            case "scalar":
                return frame.operands[source.slot].address.load(FLOAT).splat()
            case "channels":
                return (frame.operands[source.slot].address + channel * 4).load(code.floats)
            case "load":
                return self._load(source, self._y, self._x, channel)
            case "up":
                return self._upsample(source, channel)
            case "pool":
                return self._pool(source, term.span, channel)
            case "relu":
                return args[0].at_least(0)
            case "sigmoid":
                return 1 / (_exp(args[0] * -1) + 1)
        return _BINARY[term.op](*args)

    def _load(self, source: Access, y: Value, x: Value, channel: Value) -> Value:
        address = self._frame.at(source, y, x) + channel * source.item
        if source.item == 4:
            return address.load(self._code.floats)
        return address.load(self._code.vector(BYTE)).cast("zext", INT32).cast("sitofp", FLOAT)

    def _upsample(self, source: Access, channel: Value) -> Value:
        small, large = self._frame.operands[source.slot], self._output
        top, bottom, down = _taps(self._y, small.height, large.height)
        left, right, across = _taps(self._x, small.width, large.width)
        a, b, c, d = (
            self._load(source, y, x, channel) for y in (top, bottom) for x in (left, right)
        )
        above, below = a + across * (b - a), c + across * (d - c)
        return above + down * (below - above)

    def _pool(self, source: Access, window: int, channel: Value) -> Value:
        code, operand, half = self._code, self._frame.operands[source.slot], window // 2

        def span(position: Value, length: Value) -> tuple[Value | int, Value]:
            if not window:
                return 0, length
            return ((position - 1) * half).at_least(0), ((position + 1) * half + 1).at_most(length)

        total = Variable(code.constant(code.floats))
        for y in code.loop(*span(self._y, operand.height)):
            for x in code.loop(*span(self._x, operand.width)):
                total.set(total.get() + self._load(source, y, x, channel))
        area = code.integer(window**2) if window else operand.height * operand.width
        return total.get() / area.cast("sitofp", FLOAT).splat()


def _taps(position: Value, source: Value, target: Value) -> tuple[Value, Value, Value]:
    """Mirror `reference.taps`, for corners that are not aligned."""
    scale = source.cast("sitofp", FLOAT) / target.cast("sitofp", FLOAT)
    exact = ((position.cast("sitofp", FLOAT) + 0.5) * scale - 0.5).at_least(0)
    first = exact.cast("fptosi", INT).at_most(source - 1)  # a tile may overhang the output
    return first, (first + 1).at_most(source - 1), (exact - first.cast("sitofp", FLOAT)).splat()


def _exp(x: Value) -> Value:
    """Return 2^n e^r, where r is small enough for seven terms to reach FP32's precision."""
    x = x.at_least(-80).at_most(80)
    rounded = x * math.log2(math.e) + _ROUNDER
    rest = x - (rounded - _ROUNDER) * math.log(2)
    series = rest * (1 / 720) + 1 / 120
    for power in range(4, -1, -1):
        series = series * rest + 1 / math.factorial(power)
    return series * ((rounded.cast("bitcast", INT32) + 127) * 2**23).cast("bitcast", FLOAT)


def store(address: Value, item: int, value: Value) -> None:
    """Write lanes as FP32, or as bytes that are rounded to even and clamped."""
    if item == 1:
        rounded = (value + _ROUNDER).at_least(_ROUNDER).at_most(_ROUNDER + 255)
        value = rounded.cast("bitcast", INT32).cast("trunc", BYTE)
    address.store(value)


@dataclass(frozen=True)
class Pointwise(Kernel):
    """Fills outputs of one width together, so that they share their work."""

    outputs: Sequence[Output]
    width: int

    def write(self, frame: Frame) -> None:
        code, output = frame.code, frame.operands[0]
        vectors = self.width // code.lanes
        unrolled = max(count for count in range(1, _UNROLLED + 1) if vectors % count == 0)
        if any(leaf.op == "pool" for _, term in self.outputs for leaf in term.leaves()):
            unrolled = 1
        for y in code.loop(frame.start, frame.stop.at_most(output.height)):
            for x in code.loop(0, output.width):
                for first in code.loop(0, self.width, unrolled * code.lanes):
                    pixel = Pixel(frame, y, x)
                    for channel in (first + code.lanes * n for n in range(unrolled)):
                        values = [pixel.value(term, channel) for _, term in self.outputs]
                        for (target, _), value in zip(self.outputs, values, strict=True):
                            address = frame.at(target, y, x) + channel * target.item
                            store(address, target.item, value)

    def tasks(self, size: Size, threads: int) -> Tasks:
        rows = ceil_div(size[0], 8 * threads)
        return Tasks(ceil_div(size[0], rows), rows)
