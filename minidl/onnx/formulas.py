"""Numbers that are functions of the batch size."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

_POWERS = (1, -1, 2, -2, 0.5, -0.5)
_ROUNDING = 1e-14  # a few operations in float64


@dataclass(frozen=True)
class Formula:
    """A sum of `factor * batch ** power`. It is an integer where all its factors are."""

    terms: tuple[tuple[Any, Any], ...]  # (power, factor)

    def at(self, batch: int) -> Any:
        return sum(factor * batch**power for power, factor in self.terms)

    def __add__(self, other: Any) -> Any:
        terms = Counter(dict(self.terms))
        terms.update(dict(other.terms) if isinstance(other, Formula) else {0: other})
        return _formula(terms)

    def __mul__(self, other: int) -> Any:
        return _formula({power: factor * other for power, factor in self.terms})

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __rsub__(self, other: Any) -> Any:
        return self * -1 + other

    __radd__ = __add__


def _formula(terms: dict[Any, Any]) -> Any:
    """A plain number if it doesn't vary."""
    kept = tuple(sorted((power, factor) for power, factor in terms.items() if factor))
    return Formula(kept) if any(power for power, _ in kept) else terms.get(0, 0)


BATCH = _formula({1: 1})


def agree(first: Any, second: Any) -> bool:
    if isinstance(first, int) and isinstance(second, int):
        return first == second
    return math.isclose(first, second, rel_tol=_ROUNDING) or (first != first and second != second)


def fitted(batches: Sequence[int], values: Sequence[Any]) -> Formula | None:
    """Through three points: a quadratic with integer factors or, for floats, one power of the batch size."""
    if all(math.isfinite(value) and value == int(value) for value in values):
        (x0, x1, x2), (y0, y1, y2) = batches, map(Fraction, values)
        slope = (y1 - y0) / (x1 - x0)
        curve = ((y2 - y1) / (x2 - x1) - slope) / (x2 - x0)
        factors = (y0 - slope * x0 + curve * x0 * x1, slope - curve * (x0 + x1), curve)
        if all(factor.denominator == 1 for factor in factors):
            return _formula(dict(enumerate(map(int, factors))))
    for power in _POWERS if all(isinstance(value, float) for value in values) else ():
        formula = Formula(((power, values[0] / batches[0] ** power),))
        if all(map(agree, map(formula.at, batches), values)):
            return formula
    return None
