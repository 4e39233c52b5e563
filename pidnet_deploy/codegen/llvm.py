"""Building an LLVM function with Python's own operators and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir

from pidnet_deploy.codegen.target import LINE, Target

BYTE, INT16, INT32, INT, FLOAT, POINTER = (
    ir.IntType(8),
    ir.IntType(16),
    ir.IntType(32),
    ir.IntType(64),
    ir.FloatType(),
    ir.PointerType(),
)


class Value:
    """An integer, an address, a float or a vector in the function being built."""

    def __init__(self, code: FunctionBuilder, raw: Any) -> None:
        self.code, self.raw = code, raw
        self.is_float = getattr(raw.type, "element", raw.type) == FLOAT

    def like(self, other: Number) -> Any:
        """Return `other` in LLVM's form. A Python number takes this value's type."""
        if isinstance(other, Value):
            return other.raw
        return ir.Constant(self.raw.type, float(other) if self.is_float else other)

    def _arithmetic(self, name: str, left: Any, right: Any) -> Value:
        builder = self.code.builder
        if self.is_float:
            return Value(self.code, getattr(builder, f"f{name}")(left, right, flags=["contract"]))
        return Value(self.code, getattr(builder, name)(left, right))

    def __add__(self, other: Number) -> Value:
        if self.raw.type == POINTER:  # addresses count in bytes
            offset = self.code.integer(other).raw
            return Value(self.code, self.code.builder.gep(self.raw, [offset], source_etype=BYTE))
        return self._arithmetic("add", self.raw, self.like(other))

    def __sub__(self, other: Number) -> Value:
        return self._arithmetic("sub", self.raw, self.like(other))

    def __mul__(self, other: Number) -> Value:
        return self._arithmetic("mul", self.raw, self.like(other))

    def __truediv__(self, other: Number) -> Value:
        return self._arithmetic("div", self.raw, self.like(other))

    def __rtruediv__(self, other: float) -> Value:
        return self._arithmetic("div", self.like(other), self.raw)

    def __floordiv__(self, other: Number) -> Value:
        return self._arithmetic("udiv", self.raw, self.like(other))

    def __mod__(self, other: Number) -> Value:
        return self._arithmetic("urem", self.raw, self.like(other))

    def __and__(self, other: Number) -> Value:
        return self._arithmetic("and_", self.raw, self.like(other))

    def __or__(self, other: Number) -> Value:
        return self._arithmetic("or_", self.raw, self.like(other))

    def __rshift__(self, other: Number) -> Value:
        return self._arithmetic("lshr", self.raw, self.like(other))

    def equals(self, other: Number) -> Value:
        """Compare for equality."""
        return self._compare("==", other)

    def __lt__(self, other: Number) -> Value:
        return self._compare("<", other)

    def __gt__(self, other: Number) -> Value:
        return self._compare(">", other)

    def _compare(self, sign: str, other: Number) -> Value:
        builder = self.code.builder
        compare = builder.fcmp_ordered if self.is_float else builder.icmp_signed
        return Value(self.code, compare(sign, self.raw, self.like(other)))

    def at_least(self, bound: Number) -> Value:
        """Clamp from below. NaN stays NaN."""
        return select(self < bound, bound, self)

    def at_most(self, bound: Number) -> Value:
        """Clamp from above. NaN stays NaN."""
        return select(self > bound, bound, self)

    def cast(self, how: str, to: Any) -> Value:
        """Apply one of LLVM's conversions, to each lane of a vector."""
        if isinstance(self.raw.type, ir.VectorType):
            to = ir.VectorType(to, self.raw.type.count)
        return Value(self.code, getattr(self.code.builder, how)(self.raw, to))

    def splat(self, lanes: int | None = None) -> Value:
        """Repeat a scalar in every lane."""
        builder, lanes = self.code.builder, lanes or self.code.lanes
        empty, zeros = (ir.VectorType(kind, lanes)(None) for kind in (self.raw.type, INT32))
        first = builder.insert_element(empty, self.raw, INT32(0))
        return Value(self.code, builder.shuffle_vector(first, empty, zeros))

    def shuffle(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """Pick lanes of this vector, whose numbers go on into `other`."""
        order = [*lanes]
        mask = ir.VectorType(INT32, len(order))(order)
        return Value(
            self.code, self.code.builder.shuffle_vector(self.raw, (other or self).raw, mask)
        )

    def load(self, kind: Any) -> Value:
        """Read from this address."""
        return Value(self.code, self.code.builder.load(self.raw, typ=kind, align=1))

    def store(self, value: Value) -> None:
        """Write to this address."""
        self.code.builder.store(value.raw, self.raw, align=1)


Number = Value | int | float


def select(condition: Value, if_true: Number, if_false: Value) -> Value:
    """Choose between two values with no branch, lane by lane for vectors."""
    chosen = condition.code.builder.select(condition.raw, if_false.like(if_true), if_false.raw)
    return Value(condition.code, chosen)


class Variable:
    """A value that a loop carries from one pass to the next."""

    def __init__(self, first: Value) -> None:
        self._code, builder = first.code, first.code.builder
        with builder.goto_entry_block():
            self._slot = builder.alloca(first.raw.type)
        self.set(first)

    def get(self) -> Value:
        """Read it."""
        return Value(self._code, self._code.builder.load(self._slot))

    def set(self, value: Value) -> None:
        """Write it."""
        self._code.builder.store(value.raw, self._slot)


class FunctionBuilder:
    """One function that returns nothing. Python's loops are unrolled; `loop` emits a real one."""

    def __init__(self, target: Target, name: str, parameters: Sequence[Any]) -> None:
        self.target, self.lanes = target, target.lanes
        self.module = ir.Module(name)
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), parameters), name)
        # Otherwise a spilled vector can straddle two pages, and a hot loop takes 60% longer.
        function.attributes.alignstack = LINE
        function.attributes.add("norecurse")  # llvmlite writes the alignment only beside another
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.parameters = [Value(self, argument) for argument in function.args]
        self.floats = self.vector(FLOAT)

    def vector(self, element: Any) -> Any:
        """Return the type with one element in each lane."""
        return ir.VectorType(element, self.lanes)

    def constant(self, kind: Any, value: float | None = None) -> Value:
        """Return a constant, zero by default."""
        return Value(self, ir.Constant(kind, value))

    def integer(self, value: Number) -> Value:
        """Return an integer as a value."""
        return value if isinstance(value, Value) else self.constant(INT, value)

    def loop(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
        """Emit a loop, around the body of `for index in code.loop(...)`."""
        return self.while_(lambda index: index < stop, start, step)

    def while_(
        self, condition: Callable[[Value], Value], start: Number = 0, step: Number = 1
    ) -> Iterator[Value]:
        """Emit a loop that goes on while `condition(index)` holds."""
        builder, index = self.builder, Variable(self.integer(start))
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(condition(index.get()).raw, body, after)
        builder.position_at_end(body)
        yield index.get()
        index.set(index.get() + step)
        builder.branch(test)
        builder.position_at_end(after)

    def if_(self, condition: Value) -> AbstractContextManager[object]:
        """Emit an `if`."""
        return self.builder.if_then(condition.raw)

    def call(self, name: str, result: Any, *arguments: Value, **options: Any) -> Value:
        """Call an intrinsic or a C function."""
        raw = [argument.raw for argument in arguments]
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [value.type for value in raw]), name)
        return Value(self, self.builder.call(self.module.globals[name], raw, **options))

    def copy(self, target: Value, source: Value, size: Value) -> None:
        """Copy bytes."""
        volatile = self.constant(ir.IntType(1), 0)
        self.call("llvm.memcpy.p0.p0.i64", ir.VoidType(), target, source, size, volatile)

    def prefetch(self, address: Value) -> None:
        """Start bringing a cache line into the second level."""
        read, locality, data = (self.constant(INT32, value) for value in (0, 2, 1))
        self.call("llvm.prefetch.p0", ir.VoidType(), address, read, locality, data)

    def finish(self) -> str:
        """Return the function as LLVM's text."""
        self.builder.ret_void()
        return str(self.module)
