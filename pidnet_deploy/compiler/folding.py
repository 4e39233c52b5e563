"""Folding the scales and zero points in a quantised step's arithmetic into few constants.

A narrow conv has few multiply-adds for each output, so the arithmetic after it counts.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.compiler.terms import Term

Values = NDArray[np.float64]
_ONE, _ZERO = np.ones(1), np.zeros(1)


class Folder:
    """`values` reads a constant term, and `constant` makes one."""

    def __init__(
        self, values: Callable[[Term], Values], constant: Callable[[Values], Term]
    ) -> None:
        self._values, self._constant = values, constant

    def fold(self, term: Term, scale: Values = _ONE) -> Term:
        """Return `term * scale` as a constant plus multiples of terms that are not linear."""
        parts, offset = self._linear(term, scale)
        if offset.any() or not parts:
            parts.insert(0, self._constant(offset))
        return reduce(lambda total, part: Term("add", (part, total)), parts)

    def _linear(self, term: Term, scale: Values) -> tuple[list[Term], Values]:
        """Return the addends of `term * scale`, and the constant that remains."""
        if _is_constant(term):
            return [], self._values(term) * scale
        if term.op in ("add", "sub"):
            left, offset = self._linear(term.args[0], scale)
            right, other = self._linear(term.args[1], scale if term.op == "add" else -scale)
            return left + right, offset + other
        if term.op == "mul" and any(map(_is_constant, term.args)):
            other_factor, factor = sorted(term.args, key=_is_constant)
            return self._linear(other_factor, scale * self._values(factor))
        if term.op in ("relu", "clamp") and (scale > 0).all():
            return [term._replace(args=tuple(self.fold(x, scale) for x in term.args))], _ZERO
        term = term._replace(args=tuple(map(self.fold, term.args)))
        return [term if (scale == 1).all() else Term("mul", (term, self._constant(scale)))], _ZERO


def _is_constant(term: Term) -> bool:
    return term.op in ("scalar", "per_channel")
