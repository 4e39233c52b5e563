"""Storing expressions: which steps there are, and what each one reads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from pidnet_deploy.compiler.terms import Access, Output, Term
from pidnet_deploy.compiler.values import Conv, Expression, Tensor, View, expect

Step = TypeVar("Step")


class Program(Generic[Step]):
    """The steps so far, in order. Every tensor's channels are a multiple of `lanes`."""

    def __init__(self, lanes: int, assembly: Callable[[Program[Step]], Assembly[Step]]) -> None:
        self.lanes, self._assembly = lanes, assembly
        self.steps: list[Step] = []
        self.image = Tensor(3, 1)

    def store(self, parts: list[Expression], *, floats: bool = False) -> View:
        """Add the steps that put expressions side by side in memory, unless they are there."""
        first = parts[0]
        if len(parts) == 1 and first.op == "load" and first.view and not (floats and first.bytes):
            return first.view
        strides = {part.stride for part in parts}
        expect(first.stride and len(strides) == 1, "a map whose size is not the image's, halved")
        width = sum(part.width for part in parts)
        expect(
            len(parts) == 1 or not any(p.width % self.lanes for p in parts), "maps of this width"
        )
        form = None if floats or len({part.bytes for part in parts}) > 1 else first.bytes
        tensor = Tensor(self.padded(width), first.stride or 0, form)

        placed, start = [], 0
        by_width = defaultdict(list)
        for part in parts:
            placed.append((part, View(tensor, start, part.width)))
            start += part.width
            if conv := part.pending_conv():
                self.steps.append(self._assembly(self).conv_step(conv, *placed[-1]))
            else:
                by_width[part.width].append(placed[-1])
        for together in by_width.values():
            self.steps.append(self._assembly(self).pointwise_step(together))
        for part, view in placed:
            if part.op != "load":
                part.become(view)
        return View(tensor, 0, width)

    def padded(self, width: int) -> int:
        """Round a channel count up to whole vectors."""
        return width + -width % self.lanes


class Assembly(ABC, Generic[Step]):
    """Makes one step: numbers its operands, and turns its expressions into terms."""

    def __init__(self, program: Program[Step]) -> None:
        self.program = program
        self.operands: list[Any] = []  # views and constants; the outputs come first
        self.conv_terms: dict[Conv, Term] = {}  # each conv's sums, with its bias
        self._terms: dict[Expression, Term] = {}

    @abstractmethod
    def conv_step(self, conv: Conv, result: Expression, view: View) -> Step:
        """Return the step that runs `conv`, and stores the `result` that is built on it."""

    @abstractmethod
    def pointwise_step(self, parts: list[tuple[Expression, View]]) -> Step:
        """Return the step that stores several expressions of one width."""

    def outputs(self, parts: list[tuple[Expression, View]]) -> tuple[Output, ...]:
        """Return where each expression goes, and its term."""
        targets = [self.access(view) for _, view in parts]
        return tuple(map(Output, targets, [self.stored(p, view.tensor) for p, view in parts]))

    def stored(self, expression: Expression, tensor: Tensor) -> Term:
        """Return the term whose value goes into a tensor."""
        if not tensor.bytes:
            return self._term(expression)
        # Storing a byte rounds and clamps it, which does these operators' work.
        while expression.op == "quantise" or (expression.op == "relu" and not tensor.bytes.zero):
            expression = expression.args[0]
            if expression.op == "quantise" and expression.bytes != tensor.bytes:
                break
        term = Term("mul", (self._term(expression), self.scalar(1 / tensor.bytes.scale)))
        return Term("add", (term, self.scalar(tensor.bytes.zero))) if tensor.bytes.zero else term

    def slot(self, operand: object) -> int:
        """Add an operand."""
        self.operands.append(operand)
        return len(self.operands) - 1

    def access(self, view: View) -> Access:
        """Add a view as an operand."""
        return Access(self.slot(view), view.tensor.channels, view.tensor.item)

    def scalar(self, value: ArrayLike) -> Term:
        """Add a number as an operand."""
        return self.channels(value)._replace(op="scalar")

    def channels(self, values: ArrayLike) -> Term:
        """Add a number for each channel as an operand."""
        flat = np.asarray(values, np.float32).ravel()
        padded = np.zeros(self.program.padded(len(flat)), np.float32)
        padded[: len(flat)] = flat
        return Term("channels", (), Access(self.slot(padded)))

    def _term(self, expression: Expression) -> Term:
        if expression not in self._terms:
            self._terms[expression] = self._translate(expression)
        return self._terms[expression]

    def _translate(self, expression: Expression) -> Term:
        op, view = expression.op, expression.view
        expect(op != "image", "arithmetic on the image")
        if expression.conv:
            return self.conv_terms[expression.conv]
        if expression.values is not None:
            return (self.scalar if op == "scalar" else self.channels)(expression.values)
        if view is None:
            args = tuple(map(self._term, expression.args))
            if op != "quantise":
                return Term(op, args, span=expression.span)
            # Nothing is stored here, so nothing is rounded. A range from zero still acts as a ReLU.
            from_zero = expression.bytes and not expression.bytes.zero and args[0].op != "relu"
            return Term("relu", args) if from_zero else args[0]
        term = Term(op, (), self.access(view), expression.span)
        if form := view.tensor.bytes:
            term = Term("sub", (term, self.scalar(form.zero))) if form.zero else term
            term = Term("mul", (term, self.scalar(form.scale)))
        return term
